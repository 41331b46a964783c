// Model names and request ids are clients' text. They enter the page only through `append`, as text nodes.

const REFRESH_MS = 1000;
const HISTORY = 60;
const TONES = { healthy: "good", "warming up": "warn", busy: "warn", "no metrics": "warn" };

const byId = (id) => document.getElementById(id);
const histories = new Map(); // A pool's name to its last reports, the oldest first.
let paused = false;

const known = (format) => (value) => (value == null ? "–" : format(value));
const count = known((n) => n.toLocaleString("en"));
const rate = known((n) => n.toFixed(1));
const percent = known((share) => `${Math.round(100 * share)}%`);
const seconds = known((s) => (s < 1 ? `${Math.round(1000 * s)} ms` : `${s.toFixed(1)} s`));

function h(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

function table(headings, rows) {
  const row = (tag, cells) => h("tr", cells.map((cell) => h(tag, cell ?? "–")));
  return h("table", h("thead", row("th", headings)), h("tbody", rows.map((cells) => row("td", cells))));
}

function bar(share, label = percent(share), tone = "plain") {
  const filled = h("i");
  filled.style.width = percent(share ?? 0);
  return [h(`span.bar.${tone}`, filled), label];
}

function tile(title, values, format) {
  const svg = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [chart, line] = [svg("svg"), svg("polyline")];
  const top = Math.max(...values) || 1;
  const points = values.map((value, n) => (value == null ? "" : `${HISTORY - values.length + n},${1 - value / top}`));
  line.setAttribute("points", points.join(" "));
  chart.setAttribute("viewBox", `0 0 ${HISTORY - 1} 1`);
  chart.setAttribute("preserveAspectRatio", "none");
  chart.append(line);
  return h("div.tile", h("small", title), h("b", format(values.at(-1))), chart);
}

function tiles(history) {
  const each = (field) => history.map((report) => report[field]);
  const perSecond = (field) =>
    history.map((report, n) => {
      const earlier = history[Math.max(0, n - 5)];
      return n ? Math.max(0, (report[field] - earlier[field]) / (report.clock_s - earlier.clock_s)) : null;
    });
  return h(
    "div.tiles",
    tile("Finished a second", perSecond("finished"), rate),
    tile("In flight", each("in_flight"), count),
    tile("Waiting in the picker", each("waiting"), count),
    tile("Expected cache hits", each("expected_cached"), percent),
    tile("Median first token, with wait", each("median_ttft_s"), seconds),
    tile("Refused a second", perSecond("refused"), rate),
  );
}

function endpoints(pool) {
  const busiest = Math.max(1, ...pool.endpoints.map((endpoint) => endpoint.in_flight));
  return table(
    ["Endpoint", "Health", "In flight", "Running", "Queued", "KV cache used", "Cache hits", "Picks"],
    pool.endpoints.map((endpoint) => [
      [endpoint.name, " ", h("small", endpoint.side)],
      [
        endpoint.out_of_service && h("span.badge.warn", endpoint.out_of_service),
        " ",
        h(`span.badge.${TONES[endpoint.health] ?? "bad"}`, endpoint.health),
        " ",
        problem(endpoint.access_problem ?? endpoint.scrape_problem),
      ],
      bar(endpoint.in_flight / busiest, count(endpoint.in_flight)),
      count(endpoint.running),
      count(endpoint.queued),
      bar(endpoint.kv_cache_used),
      bar(endpoint.cache_hits, percent(endpoint.cache_hits), "good"),
      count(endpoint.picks),
    ]),
  );
}

const problem = (text) => text && Object.assign(h("small", text), { title: text });
const note = (title, ...text) => h("p", h("small", title, " "), ...text);

function poolSection(pool) {
  const about = [pool.algorithm, `endpoints: ${count(pool.endpoint_count)}`, `models: ${pool.models.join(", ") || "any"}`];
  const side = (s) => h("span.side", s.side, " ", bar(s.observed), h("small", ` of ${percent(s.share)} wanted`));
  return h(
    "section",
    h("h2", pool.name, pool.removed && ", removed", h("small", about.join(" · "))),
    tiles(histories.get(pool.name)),
    pool.waiting > 0 && note("queue", `${pool.held_by_choice} held by choice; longest wait ${seconds(pool.longest_wait_s)}`),
    pool.split.length > 0 && note("split", pool.split.map(side)),
    Object.entries(pool.notes).map(([title, line]) => note(title, line)),
    endpoints(pool),
    pool.endpoints.length < pool.endpoint_count && h("p.quiet", `The ${pool.endpoints.length} failing or busiest are shown.`),
  );
}

function tenantsSection({ tenants, tenant_count }) {
  const left = (allowance, per) => {
    const { remaining_tokens: remaining, limit_tokens: limit } = allowance;
    return bar(remaining / (limit || 1), `${count(remaining)} of ${count(limit)} a ${per}`, "good");
  };
  return h(
    "section",
    h("h2", "Tenants", h("small", "Tokens left")),
    table(
      ["Tenant", "Quota", "Budget"],
      tenants.map((t) => [t.name, t.quota && left(t.quota, "minute"), t.budget && left(t.budget, t.budget.per)]),
    ),
    tenants.length < tenant_count && h("p.quiet", `The ${tenants.length} with the least left are shown.`),
  );
}

function decisions(recent) {
  const link = (id) => Object.assign(h("button", id.slice(0, 13)), { onclick: () => explain(id) });
  const tone = (d) => (d.state === "answered" && d.status < 400 ? "good" : d.status >= 400 ? "bad" : "warn");
  if (!recent.length) return h("p.quiet", "No request has ended yet.");
  return table(
    ["Request", "Model", "Endpoint", "Chosen by", "Waited", "First token", "Cached: expected, reported", "Result"],
    recent.map((d) => [
      link(d.id),
      d.model,
      d.endpoint && [d.endpoint, " ", h("small", d.side)],
      d.by,
      seconds(d.waited_s || null),
      seconds(d.ttft_s),
      bar(d.expected_cached, `${percent(d.expected_cached)}, ${percent(d.cached)}`, "good"),
      h(`span.badge.${tone(d)}`, [d.status, d.refusal?.split(":")[0] ?? d.state].filter(Boolean).join(" ")),
    ]),
  );
}

async function get(path) {
  // Built from the origin, since fetch refuses a page's address that has a password in it.
  const response = await fetch(location.origin + location.pathname + path, { signal: AbortSignal.timeout(10_000) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function explain(id) {
  try {
    const why = await get(`api/explain?${new URLSearchParams({ id })}`);
    byId("why").replaceChildren(
      h("h2", why.id),
      h("dl", why.facts.flatMap(([title, text]) => [h("dt", title), h("dd", text)])),
      why.candidates.length ? table(why.columns, why.candidates) : "",
    );
  } catch (error) {
    byId("why").replaceChildren(h("p", error.message));
  }
  byId("explanation").showModal();
}

function show(status) {
  for (const { endpoints: _, ...pool } of status.pools) {
    const earlier = histories.get(pool.name) ?? [];
    histories.set(pool.name, [...earlier, { ...pool, clock_s: status.clock_s }].slice(-HISTORY));
  }
  byId("pools").replaceChildren(...status.pools.map(poolSection));
  byId("tenants").replaceChildren(status.tenants.length ? tenantsSection(status) : "");
  // Rows stay still under the pointer, so that one can be chosen.
  if (!byId("decisions").matches(":hover:has(table)")) byId("decisions").replaceChildren(decisions(status.decisions));
}

function showState(text, tone) {
  Object.assign(byId("state"), { textContent: text, className: `badge ${tone}` });
  document.body.classList.toggle("stale", tone === "bad");
}

async function refresh() {
  if (!paused && !document.hidden) {
    const status = await get("api/status").catch(() => showState("no answer from the picker", "bad"));
    if (status) {
      show(status);
      showState(status.ready ? "ready" : "not ready", status.ready ? "good" : "warn");
    }
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("pause").onclick = (event) => {
  paused = !paused;
  event.target.textContent = paused ? "Resume" : "Pause";
};
byId("ask").onsubmit = (event) => {
  event.preventDefault();
  explain(new FormData(event.target).get("id").trim());
};
refresh();
