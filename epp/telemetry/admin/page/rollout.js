// How a pool's traffic is split, and for a rollout, why.

import { h } from "./dom.js";
import { badge, bar, heading, table } from "./parts.js";
import { count, percent, several } from "./words.js";

const VERDICTS = new Map([
  [true, ["passed", "good"]],
  [false, ["failed", "bad"]],
  [null, ["inconclusive", "warn"]],
]);

export function splitPart(pool, rollout) {
  if (!rollout && !pool.split.length) return null;
  const sides = new Map(pool.split.map((side) => [side.side, side]));
  const sampled = pool.split[0]?.sampled ?? 0;
  const weight = (name) => sides.get(name)?.share ?? 0;
  const got = (name) => (sampled ? (sides.get(name)?.observed ?? 0) : null);
  const columns = [
    [rollout ? "Revision" : "Side", (side) => h("span.name", side.name || "(no label)")],
    ...(rollout ? [["Role", (revision) => revision.role]] : []),
    ["#Weight", (side) => percent(weight(side.name))],
    ["Share", (side) => bar(got(side.name))],
    ...(rollout ? [["#Endpoints", (revision) => count(revision.endpoints)]] : []),
  ];
  const rows = rollout?.revisions.length ? rollout.revisions : pool.split.map((side) => ({ name: side.side }));
  return h(
    "div.split",
    heading("h3", rollout ? "Rollout" : "Split", `shares are of the last ${several(sampled, "request")} at these weights`),
    rollout && h("p.summary", rollout.summary),
    h(
      "div.beside",
      h("div", table(`Split of ${pool.name}`, columns, rows, (side) => side.name)),
      rollout?.history.length > 0 && h("ol.history", rollout.history.map(event)),
    ),
  );
}

function event({ text, results }) {
  const check = ({ name, passed, message }) => h("li", badge(...VERDICTS.get(passed)), ` ${name}: ${message}`);
  return h("li", text, h("ul", results.map(check)));
}
