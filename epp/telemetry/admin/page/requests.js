// Recent requests, and the explanation of one.

import { h, holdsSelection } from "./dom.js";
import { badge, explainButton, heading, quiet, table } from "./parts.js";
import { percent, seconds } from "./words.js";

let listed = [];

/** The rows stay still while the reader points at them, selects in them or tabs through them. */
function isInUse() {
  const rows = document.querySelector("#decisions tbody");
  if (!rows) return false;
  const isPointedAt = matchMedia("(hover: hover)").matches && rows.matches(":hover");
  return isPointedAt || rows.matches(":has(:focus-visible)") || holdsSelection(rows);
}

export function requestsSection(decisions) {
  const isHeld = isInUse();
  if (!isHeld) listed = decisions;
  const columns = [
    ["Request", (d) => (d.id ? explainButton(d.id, h("code", d.id)) : null)],
    ["Result", result],
    ["Model", (d) => h("span.name", d.model)],
    ["Endpoint", (d) => d.endpoint && [d.endpoint, " ", h("small", d.side)]],
    ["Chosen by", (d) => d.by],
    ["#Waited", (d) => seconds(d.waited_s || null)],
    ["#First token", (d) => seconds(d.ttft_s)],
    ["#Expected hit", (d) => percent(d.expected_cached)],
    ["#Reported hit", (d) => percent(d.cached)],
  ];
  return h(
    "section",
    { id: "decisions", "data-key": "decisions" },
    heading("h2", "Recent requests", isHeld ? "held still while you use them" : "choose one to see why"),
    listed.length ? table("Recent requests", columns, listed, (d) => d.id) : quiet("No request has ended yet."),
  );
}

function result({ state, status, refusal }) {
  const tone = status >= 400 ? "bad" : state === "answered" ? "good" : "warn";
  const word = refusal?.split(":")[0] ?? (status >= 400 ? "failed" : state);
  return badge([status, word].filter(Boolean).join(" "), tone);
}

export function explanation(why) {
  const terms = (kind, pairs) => h(`dl.${kind}`, pairs.map(([term, text]) => [h("dt", term), h("dd", text)]));
  const columns = why.columns.map((title, n) => [n ? `#${title}` : title, (row) => row[n]]);
  return [
    h("h2", h("code", why.id)),
    h("p.sentence", why.sentence),
    terms("facts", why.facts),
    why.candidates.length > 0 && table("Candidates", columns, why.candidates, (row) => row[0], Infinity),
    why.key.length > 0 && terms("key", why.key),
  ];
}
