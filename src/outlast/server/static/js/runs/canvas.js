// A virtualized view of a layout. Only the nodes near the viewport are in the DOM.

import { h, setChildren, throttleToFrame } from "../dom.js";

const OVERSCAN_PIXELS = 300;
const MIN_FIT_ZOOM = 0.64;
const SCROLLING_ZOOM = 0.85;
const KEY_OFFSETS = {
  ArrowDown: 1,
  ArrowRight: 1,
  ArrowUp: -1,
  ArrowLeft: -1,
  PageDown: 10,
  PageUp: -10,
  End: Infinity,
  Home: -Infinity,
};

export class Canvas {
  #renderedNodes = new Map();
  #selectedKey = null;
  #zoom = 1;

  /** `onActivate` follows `onSelect` when a node is clicked, but not on an arrow key. */
  constructor({ onSelect, onActivate }, signal) {
    Object.assign(this, { onSelect, onActivate });
    this.decorations = h(".canvas-decorations");
    this.surface = h(".canvas-surface", this.decorations);
    const scheduleRender = throttleToFrame(() => this.#renderViewport());
    this.element = h(
      ".canvas",
      { onscroll: scheduleRender, onkeydown: (event) => this.#handleKeyDown(event) },
      this.surface,
    );
    const observer = new ResizeObserver(() => {
      this.#fitToWidth();
      scheduleRender();
    });
    observer.observe(this.element);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  show(layout) {
    const hasWidthChanged = layout.width !== this.layout?.width;
    this.layout = layout;
    this.element.dataset.kind = layout.kind;
    Object.assign(this.surface.style, {
      width: layout.width ? `${layout.width}px` : "",
      height: `${layout.height}px`,
    });
    if (hasWidthChanged) this.#fitToWidth();
    this.#renderViewport();
  }

  /** Scale a wide graph to fit, unless that would make it unreadable. */
  #fitToWidth() {
    if (!this.layout) return;
    const fitZoom = (this.element.clientWidth - 1) / (this.layout.width ?? 1);
    this.surface.style.zoom = this.#zoom =
      fitZoom < MIN_FIT_ZOOM ? SCROLLING_ZOOM : Math.min(fitZoom, 1);
    const node = this.layout.nodes.find(({ item }) => item.key === this.#selectedKey);
    this.element.scrollLeft =
      (node?.width ? (node.x + node.width / 2) * this.#zoom : this.element.scrollWidth / 2) -
      this.element.clientWidth / 2;
  }

  revealSelection() {
    this.#scrollToNode(
      this.layout.nodes.find(({ item }) => item.key === this.#selectedKey) ?? this.layout.nodes[0],
    );
  }

  select(item) {
    if (!item) this.#renderedNodes.get(this.#selectedKey)?.element.focus();
    this.#selectedKey = item?.key;
    this.onSelect(item);
    this.#renderViewport();
  }

  #scrollToNode({ y, height }) {
    const { scrollTop, clientHeight } = this.element;
    this.element.scrollTop = Math.min(
      Math.max(scrollTop, (y + height + 30) * this.#zoom - clientHeight),
      (y - 30) * this.#zoom,
    );
    this.#renderViewport();
  }

  #handleKeyDown(event) {
    const { nodes } = this.layout;
    const index = nodes.findIndex(
      ({ item }) => this.#renderedNodes.get(item.key)?.element === event.target,
    );
    if (!(event.key in KEY_OFFSETS) || index < 0) return;
    event.preventDefault();
    const next = nodes[Math.min(Math.max(index + KEY_OFFSETS[event.key], 0), nodes.length - 1)];
    this.#scrollToNode(next);
    this.#renderedNodes.get(next.item.key).element.focus();
    if (this.#selectedKey) this.select(next.item);
  }

  #renderViewport() {
    if (!this.layout) return;
    const { scrollTop, clientHeight } = this.element;
    const [minY, maxY] = [
      scrollTop - OVERSCAN_PIXELS,
      scrollTop + clientHeight + OVERSCAN_PIXELS,
    ].map((y) => y / this.#zoom);
    const isNearViewport = ({ y, height }) => y < maxY && y + height > minY;
    setChildren(
      this.decorations,
      this.layout.decorations
        .filter(isNearViewport)
        .map((decoration) => positionElement(decoration.render(), decoration)),
    );
    const previousNodes = this.#renderedNodes;
    const focused = document.activeElement;
    this.#renderedNodes = new Map();
    let previous = this.decorations;
    for (const node of this.layout.nodes) {
      const { key } = node.item;
      const previousNode = previousNodes.get(key);
      if (!isNearViewport(node) && previousNode?.element !== focused) continue;
      const label = node.getLabel();
      const labelKey = JSON.stringify([this.layout.kind, label]);
      const element = previousNode?.element ?? node.render(label);
      if (!previousNode) previous.after(element);
      else if (previousNode.labelKey !== labelKey) updateElement(element, node.render(label));
      element.onclick = () => {
        this.select(node.item);
        this.onActivate(node.item);
      };
      element.ariaPressed = key === this.#selectedKey;
      previous = positionElement(element, node);
      this.#renderedNodes.set(key, { element, labelKey });
    }
    for (const [key, { element }] of previousNodes)
      if (!this.#renderedNodes.has(key)) element.remove();
  }
}

/** Give `element` the content of `source`. Replacing it would lose the focus, or a click in progress. */
function updateElement(element, source) {
  for (const name of element.getAttributeNames()) element.removeAttribute(name);
  for (const { name, value } of source.attributes) element.setAttribute(name, value);
  element.replaceChildren(...source.childNodes);
}

function positionElement(element, { x, y, width, height }) {
  Object.assign(
    element.style,
    { top: `${y}px`, height: `${height}px` },
    width && { left: `${x}px`, width: `${width}px` },
  );
  return element;
}
