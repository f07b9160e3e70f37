// DOM helpers. Strings always become text nodes, never HTML.

import { renderIcon } from "./icons.js";

/** Create an element: `h("a.class.other", { href }, ...children)`. Attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (name === "value") element.value = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, children);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const getFocusKey = (element) =>
  element.dataset.key ?? element.getAttribute("href") ?? element.ariaLabel ?? element.textContent;

/** Replace the children only if `key` has changed, preserving the keyboard focus. */
export function renderIfChanged(element, key, renderChildren) {
  const serializedKey = JSON.stringify(key);
  if (element.renderedKey === serializedKey) return;
  element.renderedKey = serializedKey;
  const focused = element.querySelector(":focus:not(.approval *)");
  setChildren(element, renderChildren());
  if (focused)
    [...element.querySelectorAll(focused.tagName)]
      .find((other) => getFocusKey(other) === getFocusKey(focused))
      ?.focus({ preventScroll: true });
}

export function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return setChildren(element, children);
}

/** Wrap `handler` so that calls are ignored until its promise has settled. */
function ignoreWhilePending(handler) {
  let isPending = false;
  return async (event) => {
    if (isPending) return;
    isPending = true;
    try {
      await handler(event);
    } finally {
      isPending = false;
    }
  };
}

/** Return a form's `submit` listener, which ignores submissions while `handler` is pending. */
export function createSubmitHandler(handler) {
  const submit = ignoreWhilePending(handler);
  return (event) => {
    event.preventDefault();
    submit(event);
  };
}

export const renderButton = (label, onclick, { kind = "", iconName } = {}) =>
  h(
    `button.button.${kind}`,
    { type: "button", onclick: ignoreWhilePending(onclick) },
    iconName && renderIcon(iconName),
    h("span", label),
  );

export const renderIconButton = (iconName, label, onclick) =>
  h(
    "button.icon-button",
    { type: "button", title: label, "aria-label": label, onclick: ignoreWhilePending(onclick) },
    renderIcon(iconName),
  );

/** Render an untrusted URL as a link if it is http or https, and otherwise as text. */
export const renderExternalLink = (selector, url, ...children) =>
  /^https?:\/\//i.test(url)
    ? h(`a${selector}`, { href: url, target: "_blank", rel: "noopener noreferrer" }, children)
    : h(`span${selector}`, children);

export const renderImage = ({ data, media_type }, alt = "An attached image") =>
  h("img.picture", {
    alt,
    src: `data:${/^image\/[\w+]+$/.test(media_type) ? media_type : "image/png"};base64,${data}`,
  });

/** Render a file of a message or a result: an image, or a chip that downloads a PDF. */
export function renderFile(file, alt) {
  if (file.media_type !== "application/pdf") return renderImage(file, alt);
  const name = file.name ?? "document.pdf";
  return h(
    "a.chip",
    {
      href: `data:application/pdf;base64,${file.data}`,
      download: name.endsWith(".pdf") ? name : `${name}.pdf`,
    },
    renderIcon("file"),
    h("span.cut", name),
  );
}

/** Render backticked spans, such as commands in error messages, as code. */
export const renderInlineCode = (text) =>
  text.split(/`([^`]*)`/).map((part, index) => (index % 2 ? h("code", part) : part));

/** Render an empty state or an error state. */
export const renderEmptyState = (iconName, title, text, ...actions) =>
  h(
    ".blank",
    h(".blank-icon", renderIcon(iconName)),
    h("h2", title),
    text && h("p", renderInlineCode(text)),
    actions,
  );

export const renderLoadError = (subject, { message }, href, linkText) =>
  renderEmptyState(
    "alert",
    `This ${subject} can't be opened`,
    message,
    h("a.button", { href }, linkText),
  );

export const renderSkeleton = (rowCount = 4) =>
  h(
    ".skeleton",
    { role: "status", "aria-label": "Loading" },
    Array.from({ length: rowCount }, () => h("i")),
  );

function formatEstimate(seconds) {
  if (!seconds) return "";
  const duration = seconds < 90 ? `${Math.ceil(seconds)} s` : `${Math.round(seconds / 60)} min`;
  return `, about ${duration} left`;
}

export const renderProgress = ({ text, done = 0, total, remaining_seconds: seconds }) =>
  h(
    ".progress",
    h("span", text),
    h("span.faint", `${Math.floor((100 * done) / total)}%${formatEstimate(seconds)}`),
    h("progress", { max: total, value: done, "aria-label": text }),
  );

export function renderSegmentedControl(label, choices, selectedValue, onSelect) {
  const buttons = Object.entries(choices).map(([value, text]) => {
    const onclick = () => {
      for (const other of buttons) other.setAttribute("aria-pressed", other === choiceButton);
      onSelect(value);
    };
    const choiceButton = h(
      "button",
      { type: "button", "aria-pressed": String(value === String(selectedValue)), onclick },
      text,
    );
    return choiceButton;
  });
  return h(".segments", { role: "group", "aria-label": label }, buttons);
}

/** Return a function that schedules `callback` at most once per animation frame. */
export function throttleToFrame(callback) {
  let isScheduled = false;
  return () => {
    if (isScheduled) return;
    isScheduled = true;
    requestAnimationFrame(() => {
      isScheduled = false;
      callback();
    });
  };
}

/** Return a function that serializes `callback`. Calls during a run coalesce into one rerun. */
export function coalesceCalls(callback) {
  let isRunning = false;
  let isRerunRequested = false;
  return async function run() {
    isRerunRequested = isRunning;
    if (isRunning) return;
    isRunning = true;
    try {
      await callback();
    } finally {
      isRunning = false;
      if (isRerunRequested) run();
    }
  };
}
