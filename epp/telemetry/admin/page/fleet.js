// What belongs to no one pool: drains, tenants, and requests that never reached a pool.

import { h } from "./dom.js";
import { badge, bar, heading, quiet, table } from "./parts.js";
import { count, duration, percent, several } from "./words.js";

const section = (id, ...content) => h("section", { id, "data-key": id }, content);
const name = (item) => h("span.name", item.name);
const byName = (item) => item.name;

export function drainsSection(drains = []) {
  if (!drains.length) return null;
  const columns = [
    ["Drain", name],
    ["State", (d) => (d.safe ? badge("safe to stop", "good") : badge("not yet safe", "warn"))],
    ["#In flight", (d) => count(d.in_flight)],
    ["#May be retried", (d) => count(d.may_be_retried)],
    ["#In the engine", (d) => count(d.in_engine)],
    ["#Replicas awaited", (d) => (d.awaited_replicas ? count(d.awaited_replicas.length) : "not known")],
  ];
  const unsafeFirst = drains.toSorted((a, b) => a.safe - b.safe);
  return section("drains", heading("h2", "Drains"), table("Drains", columns, unsafeFirst, byName));
}

export function unroutedSection(counts) {
  const rows = Object.entries(counts).map(([name, refused]) => ({ name, refused }));
  if (!rows.length) return null;
  const columns = [
    ["Reason", name],
    ["#Requests", (row) => count(row.refused)],
  ];
  const title = "Refused before any pool";
  return section("unrouted", heading("h2", title, "since the picker started"), table(title, columns, rows, byName));
}

/** `usage` is the ledger's day, or else has the `problem` that keeps it from being read. */
export function usageSection(usage) {
  if (usage?.problem) return section("usage", heading("h2", "Usage by tenant"), quiet(usage.problem));
  if (!usage?.tenants.length) return null;
  const estimated = (t) => t.estimated_input_tokens + t.estimated_output_tokens;
  const columns = [
    ["Tenant", name],
    ["Share of tokens", (t) => bar((t.input_tokens + t.output_tokens + estimated(t)) / (usage.tokens || 1))],
    ["#Requests", (t) => count(t.requests)],
    ["#Input tokens", (t) => count(t.input_tokens)],
    ["#Cached", (t) => percent(t.input_tokens ? t.cached_tokens / t.input_tokens : null)],
    ["#Output tokens", (t) => count(t.output_tokens)],
    ...(usage.tenants.some(estimated) ? [["#Estimated tokens", (t) => count(estimated(t))]] : []),
  ];
  return section(
    "usage",
    heading("h2", "Usage by tenant", `${usage.day} in UTC, ${several(usage.tenant_count, "tenant")}`),
    table("Usage by tenant", columns, usage.tenants, byName),
    usage.tenants.length < usage.tenant_count && quiet(`The ${usage.tenants.length} largest are listed.`),
  );
}

export function balancesSection({ tenants, tenant_count }) {
  if (!tenants.length) return null;
  const share = (allowance) => (allowance ? allowance.remaining_tokens / (allowance.limit_tokens || 1) : 1);
  const least = (tenant) => Math.min(share(tenant.quota), share(tenant.budget));
  const left = (allowance, per) => {
    const label = `${count(allowance.remaining_tokens)} of ${count(allowance.limit_tokens)} a ${per}`;
    return bar(share(allowance), label, "good");
  };
  const columns = [
    ["Tenant", (t) => [name(t), least(t) === 0 && [" ", badge("used up", "warn")]]],
    ["Quota left", (t) => t.quota && left(t.quota, "minute")],
    ["Budget left", (t) => t.budget && left(t.budget, t.budget.per)],
    ["#Renews in", (t) => t.budget && duration(t.budget.reset_s)],
  ];
  return section(
    "tenants",
    heading("h2", "Quotas and budgets", "in tokens, the least left first"),
    table("Quotas and budgets", columns, tenants.toSorted((a, b) => least(a) - least(b)), byName),
    tenants.length < tenant_count && quiet(`The ${tenants.length} with the least left are listed.`),
  );
}
