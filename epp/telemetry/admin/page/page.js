// Puts the sections together, says how fresh they are, and follows the reader's clicks.

import { h, holdsSelection, patch } from "./dom.js";
import { Feed, get } from "./feed.js";
import { balancesSection, drainsSection, unroutedSection, usageSection } from "./fleet.js";
import { opened } from "./parts.js";
import { poolSections } from "./pool.js";
import { explanation, requestsSection } from "./requests.js";
import { remember } from "./tiles.js";
import { stateOf, troublesSection } from "./troubles.js";
import { duration } from "./words.js";

const FRESH_S = 5;
const NAME = document.title;

const byId = (id) => document.getElementById(id);
const status = new Feed("api/status", 1000, statusChanged);
const usage = new Feed("api/usage/today", 5000, usageChanged);

function statusChanged() {
  if (!status.failure) {
    remember(status.value);
    draw();
  }
  drawHeader();
}

function usageChanged() {
  if (!status.failure) draw();
}

function draw() {
  const report = status.value;
  if (!report) return;
  const hasLedger = usage.failure?.status !== 404;
  const sections = [
    troublesSection(report.troubles),
    ...poolSections(report),
    drainsSection(report.drains),
    unroutedSection(report.refused_before_a_pool),
    hasLedger && usageSection(usage.failure ? { problem: usage.failure.message } : usage.value),
    balancesSection(report),
    requestsSection(report.decisions),
  ];
  patch(document.querySelector("main"), sections.filter(Boolean));
}

/** The state of the fleet. When that is not known now, the cause instead. */
function headline() {
  if (status.failure) return { text: status.failure.state, tone: "bad", cause: status.failure.message };
  if (status.isPaused) return { text: "Paused", tone: "plain", cause: "You have paused this page." };
  if (!status.value) return { text: "Connecting", tone: "plain" };
  if (status.age_s > FRESH_S) return { text: "Updating", tone: "plain", cause: "New figures are on their way." };
  const state = stateOf(status.value.troubles);
  return status.value.ready ? state : { ...state, text: "Not ready" };
}

function drawHeader() {
  const { text, tone, cause } = headline();
  const age = status.value && duration(status.age_s);
  const write = (id, words) => patch(byId(id), [new Text(words)]);
  write("state", text);
  write("age", age && !cause ? `updated ${status.age_s < 2 ? "just now" : `${age} ago`}` : "");
  write("stale", cause ? `${cause} ${age ? `These figures are ${age} old.` : "There are no figures yet."}` : "");
  write("pause", status.isPaused ? "Resume" : "Pause");
  byId("state").className = `badge ${tone}`;
  Object.assign(byId("stale"), { hidden: !cause, className: tone });
  document.body.classList.toggle("stale", Boolean(status.failure));
  document.title = tone === "good" ? NAME : `${text} · ${NAME}`;
}

function togglePause() {
  status.isPaused = !status.isPaused;
  usage.isPaused = status.isPaused;
  drawHeader();
}

async function explain(id) {
  const content = await get(`api/explain?${new URLSearchParams({ id })}`).then(explanation, (e) => h("p", e.message));
  byId("why").replaceChildren(h("div", content));
  byId("explanation").showModal();
}

function open(name, isOpen) {
  opened.set(name, isOpen);
  draw();
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  const { explain: id, toggle, pool } = button?.dataset ?? {};
  if (id && !holdsSelection(button)) explain(id); // A drag that selects an id ends in a click too.
  if (toggle) open(toggle, button.ariaExpanded !== "true");
  if (pool) {
    if (!byId(`pool ${pool}`)) open("pools", true);
    open(`pool ${pool}`, true);
    byId(`pool ${pool}`)?.scrollIntoView();
  }
});
byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  explain(new FormData(event.target).get("id").trim());
});
byId("pause").addEventListener("click", togglePause);
setInterval(drawHeader, 500);
status.run();
usage.run();
