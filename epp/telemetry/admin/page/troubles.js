// What is wrong, the worst first.

import { h } from "./dom.js";
import { badge, explainButton, firstOf } from "./parts.js";

const TONES = { critical: "bad", warning: "warn", notice: "plain" };
const STATES = { critical: "Failing", warning: "Degraded" };
const FIRST_TROUBLES = 5;

/** In a word. The picker sends the worst first. */
export function stateOf([worst]) {
  const text = STATES[worst?.severity];
  return text ? { text, tone: TONES[worst.severity] } : { text: "Serving", tone: "good" };
}

export function troublesSection(troubles) {
  if (!troubles.length) return null;
  const { shown, button } = firstOf("troubles", troubles, FIRST_TROUBLES);
  const attributes = { id: "troubles", "data-key": "troubles", "aria-label": "Trouble" };
  return h(`section.${TONES[troubles[0].severity]}`, attributes, h("ul", shown.map(line)), button);
}

function line({ severity, pool, text, request_id }) {
  return h(
    "li",
    { "data-key": `${pool} ${text.replace(/[\d.,]+/g, "")}` },
    badge(severity, TONES[severity]),
    h(
      "span",
      pool != null && [h("button.link.pool-name", { "data-pool": pool }, pool), ": "],
      h("span.text", text),
      request_id && [" ", explainButton(request_id, "Explain one")],
    ),
  );
}
