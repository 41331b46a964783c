// A pool's main figures, each over the last minute.

import { h } from "./dom.js";
import { count, percent, rate, seconds, several } from "./words.js";

const HISTORY_S = 60;
const RATE_OVER_S = 5;

let histories = new Map(); // A pool's name to its figures at each refresh, the oldest first.

export function remember(status) {
  const now_s = status.clock_s;
  const historyOf = ({ name, finished, failed, refused, in_flight, waiting, median_ttft_s, expected_cached }) => {
    // Counts start again when the picker does.
    const earlier = (histories.get(name) ?? []).filter(
      (point) => now_s - HISTORY_S <= point.at_s && point.at_s < now_s && point.ended <= finished + refused,
    );
    const totals = { at_s: now_s, ended: finished + refused, errors: failed + refused };
    const base = earlier.findLast((point) => point.at_s <= now_s - RATE_OVER_S) ?? earlier[0];
    const perSecond = (of) => (base ? Math.max(0, of(totals) - of(base)) / (now_s - base.at_s) : null);
    const rates = { answered_rate: perSecond((p) => p.ended - p.errors), error_rate: perSecond((p) => p.errors) };
    return [...earlier, { ...totals, ...rates, in_flight, waiting, median_ttft_s, expected_cached }];
  };
  histories = new Map(status.pools.map((pool) => [pool.name, historyOf(pool)]));
}

export function tiles(pool) {
  const history = histories.get(pool.name);
  const latest = history.at(-1);
  const sample = pool.sampled ? `last ${several(pool.sampled, "request")}` : "no request yet";

  function tile(title, field, format, detail, tone = "plain") {
    const points = history.filter((point) => point[field] != null);
    const top = Math.max(...points.map((point) => point[field])) || 1;
    const line = points.map((point) => `${(point.at_s - latest.at_s).toFixed(2)},${(1 - point[field] / top).toFixed(3)}`);
    const frame = { viewBox: `-${HISTORY_S} 0 ${HISTORY_S} 1`, preserveAspectRatio: "none", "aria-hidden": true };
    const chart = h("svg", frame, h("polyline", { points: line.join(" ") }));
    return h(`div.tile.${tone}`, h("small", title), h("b", format(latest[field])), chart, h("small", detail));
  }

  const errors = `${count(pool.failed)} failed, ${count(pool.refused)} refused`;
  return h(
    "div.tiles",
    tile("Answered a second", "answered_rate", rate, `${count(pool.finished - pool.failed)} in all`),
    tile("Errors a second", "error_rate", rate, errors, latest.error_rate ? "bad" : "plain"),
    tile("In flight", "in_flight", count, "on the endpoints"),
    tile("Waiting in the picker", "waiting", count, `${count(pool.held_by_choice)} held by choice`),
    tile("Median first token", "median_ttft_s", seconds, sample),
    tile("Expected cache hits", "expected_cached", percent, sample),
  );
}
