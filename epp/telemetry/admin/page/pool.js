// One pool: its figures, its endpoints, its split or rollout, who waits, and its caches.

import { h } from "./dom.js";
import { badge, bar, firstOf, heading, opened, quiet, table, toggle } from "./parts.js";
import { splitPart } from "./rollout.js";
import { tiles } from "./tiles.js";
import { stateOf } from "./troubles.js";
import { compact, count, percent, seconds, several } from "./words.js";

const OPEN_POOLS = 3; // Later ones start closed.
const HEALTH_TONES = { healthy: "good", "warming up": "plain" };

/** Of more pools than start open, those in trouble come first. */
export function poolSections(status) {
  const troubled = [...new Set(status.troubles.filter((t) => t.severity !== "notice").map((t) => t.pool))];
  const rank = (pool) => (troubled.includes(pool.name) ? troubled.indexOf(pool.name) : troubled.length);
  const pools = status.pools.length > OPEN_POOLS ? status.pools.toSorted((a, b) => rank(a) - rank(b)) : status.pools;
  const { shown, button } = firstOf("pools", pools);
  return [...shown.map((pool, place) => poolSection(pool, place, status)), button];
}

function poolSection(pool, place, status) {
  const name = `pool ${pool.name}`;
  const isOpen = opened.get(name) ?? place < OPEN_POOLS;
  const rollout = status.rollouts?.find((each) => each.pool === pool.name);
  const state = stateOf(status.troubles.filter((trouble) => trouble.pool === pool.name));
  const about = [
    `${count(pool.serving_count)} of ${several(pool.endpoint_count, "endpoint")} serving`,
    pool.algorithm,
    `models: ${pool.models.join(", ") || "any"}`,
    pool.fell_back > 0 && `${count(pool.fell_back)} fell back`,
  ];
  return h(
    "section.pool",
    { id: name, "data-key": name },
    h(
      "h2",
      toggle(name, isOpen, pool.name),
      " ",
      pool.removed ? badge("removed", "warn") : badge(state.text, state.tone),
      " ",
      h("small", about.filter(Boolean).join(" · ")),
    ),
    isOpen && [
      tiles(pool),
      endpoints(pool, rollout),
      pool.notes.drained && quiet(`Drained, and ${pool.notes.drained}.`),
      splitPart(pool, rollout),
      h("div.beside", waits(pool), tiers(pool)),
    ],
  );
}

function endpoints(pool, rollout) {
  const busiest = Math.max(1, ...pool.endpoints.map((endpoint) => endpoint.in_flight));
  const roles = new Map(rollout?.revisions.map((revision) => [revision.name, revision.role]));
  const columns = [
    ["Endpoint", (e) => [h("span.name", e.name), e.side && [" ", h("small", e.side)]]],
    ["Health", (e) => health(e, roles.get(e.side ?? ""))],
    ["In flight", (e) => bar(e.in_flight / busiest, count(e.in_flight))],
    ["#Running", (e) => count(e.running)],
    ["#Queued", (e) => count(e.queued)],
    ["KV cache used", (e) => bar(e.kv_cache_used)],
    ["Cache hits", (e) => bar(e.cache_hits, percent(e.cache_hits), "good")],
    ["Cache contents", (e) => [e.cache_is_known ? "known" : "estimated", offload(e)]],
    ["#Picks", (e) => count(e.picks)],
  ];
  return [
    table(`Endpoints of ${pool.name}`, columns, pool.endpoints, (e) => `${e.address} ${e.rank}`),
    pool.endpoints.length < pool.endpoint_count && quiet(`The ${pool.endpoints.length} troubled or busiest are listed.`),
  ];
}

const offload = (e) => e.offload_tokens > 0 && h("small", ` with a ${compact(e.offload_tokens)}-token lower tier`);

function health(endpoint, role) {
  const { health, out_of_service: outOfService } = endpoint;
  const tone = HEALTH_TONES[health] ?? (endpoint.can_serve ? "warn" : "bad");
  const isDropped = outOfService === "no weight" && (role === "rolled back" || role === "retired");
  const problem = endpoint.access_problem ?? endpoint.scrape_problem;
  return [
    outOfService && [badge(isDropped ? role : outOfService, role === "rolled back" ? "warn" : "plain"), " "],
    badge(health, outOfService ? "plain" : tone),
    problem && h("small.problem", problem),
  ];
}

function waits(pool) {
  if (!pool.classes.length) return null;
  const columns = [
    ["Priority", (c) => [String(c.priority), " ", h("small.name", c.objectives.join(", "))]],
    ["#Waiting", (c) => count(c.waiting)],
    ["#Oldest", (c) => seconds(c.longest_wait_s)],
    ["#Median", (c) => seconds(c.median_wait_s)],
    ["#p95", (c) => seconds(c.p95_wait_s)],
    ["#Refused", (c) => `${count(c.refused)} of ${count(c.sampled)}`],
  ];
  const reasons = new Set(pool.classes.map((each) => each.waits_for).filter(Boolean));
  return h(
    "div.waits",
    heading("h3", "Waits by class", "now, and of recent requests"),
    table(`Waits in ${pool.name}`, columns, pool.classes, (c) => c.priority),
    reasons.size > 0 && quiet(`The oldest wait for ${[...reasons].join("; ")}.`),
  );
}

function tiers(pool) {
  if (!pool.cache_tiers.length) return null;
  const columns = [
    ["Tier", (t) => t.tier],
    ["Share of prompts", (t) => bar(t.expected_cached, percent(t.expected_cached), "good")],
    ["#Tokens", (t) => compact(t.size_tokens)],
    ["#Filled", (t) => percent(t.filled)],
  ];
  return h(
    "div.tiers",
    heading("h3", "Cache tiers", "as the picker estimates them"),
    table(`Cache tiers of ${pool.name}`, columns, pool.cache_tiers, (t) => t.tier),
  );
}
