// Builds elements. A string only ever becomes a text node, and the page's CSP refuses markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {string | Record<string, string | boolean | undefined>} attributes Or only the class.
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  const named = typeof attributes === "string" ? { class: attributes } : attributes;
  for (const [name, value] of Object.entries(named)) {
    if (value) element.setAttribute(name, value === true ? "" : value);
  }
  fill(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
}

/**
 * Makes `children` the children of `parent`. Those that stay in order are not touched, and so keep
 * their focus and scroll position.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/**
 * Sets the text only if it differs, so that a selection in it survives.
 * @param {Node} node
 * @param {string} text
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** @param {string} label A text field's placeholder, which is also its accessible name. */
export const labeled = (label) => ({ placeholder: label, "aria-label": label });

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {string} label
 * @param {() => void} action
 * @param {string} [style]
 */
export function button(label, action, style) {
  const element = h("button", { type: "button", class: style }, label);
  element.addEventListener("click", action);
  return element;
}

/**
 * Returns a function that schedules `draw` for the next frame. Repeated calls draw once.
 * @param {() => void} draw
 */
export function oncePerFrame(draw) {
  let isAsked = false;
  return () => {
    if (isAsked) return;
    isAsked = true;
    requestAnimationFrame(() => {
      isAsked = false;
      draw();
    });
  };
}

/**
 * Keeps one item for each key between draws, so that its elements keep their focus and their input.
 * @template D, I
 * @param {(data: D) => string} key
 * @param {(data: D) => I} create
 * @returns {(all: D[]) => I[]} The item for each of `all`. Other items are forgotten.
 */
export function keyed(key, create) {
  /** @type {Map<string, I>} */
  let known = new Map();
  return (all) => {
    known = new Map(all.map((data) => [key(data), known.get(key(data)) ?? create(data)]));
    return [...known.values()];
  };
}
