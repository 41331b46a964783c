// Figures as people read them. Null is unknown.

export const UNKNOWN = "–";

const known = (format) => (value) => (value == null ? UNKNOWN : format(value));
const compactly = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const fully = new Intl.NumberFormat("en");

export const count = known(fully.format);
export const compact = known(compactly.format);
export const rate = known((n) => (n < 100 ? n.toFixed(1) : count(Math.round(n))));
export const percent = known((share) => `${Math.round(100 * share)}%`);
export const seconds = known((s) => (s < 1 ? `${Math.round(1000 * s)} ms` : `${s.toFixed(1)} s`));
export const several = (n, thing) => `${count(n)} ${thing}${n === 1 ? "" : "s"}`;

export function duration(s) {
  if (s < 120) return `${Math.floor(s)} s`;
  if (s < 7200) return `${Math.floor(s / 60)} min`;
  return s < 172_800 ? `${Math.floor(s / 3600)} h` : `${Math.floor(s / 86_400)} days`;
}
