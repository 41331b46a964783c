// Model names, tenants and request ids are clients' text. They enter the page only as text nodes and attribute values.

const isAttributes = (value) => value?.constructor === Object;

/** `h("td.number", {title: "…"}, "12")`. Children may be nested in arrays, and empty ones are left out. */
export function h(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const isSvg = tag === "svg" || tag === "polyline";
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(isAttributes(children[0]) ? children.shift() : {})) {
    if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  return element;
}

export const holdsSelection = (element) => !getSelection().isCollapsed && element.contains(getSelection().anchorNode);

/** Makes `parent` hold what `wanted` does. Nodes that stay are changed in place, and keep scroll, focus and selection. */
export function patch(parent, wanted) {
  const present = byIdentity(parent.childNodes);
  const next = byIdentity(wanted);
  for (const [identity, node] of present) {
    if (!next.has(identity)) node.remove();
  }
  let place = parent.firstChild;
  for (const [identity, node] of next) {
    const kept = present.get(identity);
    if (kept) update(kept, node);
    if (kept && kept === place) place = place.nextSibling;
    else parent.insertBefore(kept ?? node, place);
  }
}

// A node is the same as before if it has the same `data-key`, or else the same place among those of its kind.
function byIdentity(nodes) {
  const seen = new Map();
  const identified = new Map();
  for (const node of nodes) {
    const kind = `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0] ?? ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    identified.set(`${seen.get(kind)} ${kind}`, node);
  }
  return identified;
}

function update(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patch(node, wanted.childNodes);
}
