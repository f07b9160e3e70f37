// Server-rendered Markdown and code. The Trusted Types policy forbids any other HTML.

import { fetchJson } from "./api.js";
import { h, renderIconButton, setChildren } from "./dom.js";
import { renderIcon } from "./icons.js";

const policy = globalThis.trustedTypes?.createPolicy("markup", { createHTML: (html) => html });
export const MAX_RENDER_LENGTH = 200000;
let queue = [];
let pendingFlush = Promise.resolve();

/** Resolve to HTML, or to undefined if the request fails. Calls in one tick share a request. */
export function requestHtml(text, language) {
  if (!queue.length) pendingFlush = Promise.resolve().then(flushQueue);
  return new Promise((resolve) => queue.push({ payload: { text, language }, resolve }));
}

async function flushQueue() {
  const requests = queue;
  queue = [];
  while (requests.length) {
    const batch = requests.splice(0, 200);
    const htmlItems = await fetchJson("api/render", {
      body: batch.map(({ payload }) => payload),
    }).catch(() => []);
    batch.forEach(({ resolve }, index) => resolve(htmlItems[index]));
  }
}

export const waitForRendering = () => pendingFlush;

export function parseHtml(html) {
  const template = h("template");
  template.innerHTML = policy ? policy.createHTML(html) : html;
  for (const block of template.content.querySelectorAll("pre")) {
    const head = h(
      ".code-head",
      h("span", block.dataset.language || "text"),
      renderCopyButton(() => block.textContent, "Copy code"),
    );
    const wrapper = h(".code-block", { "data-line": block.dataset.line }, head);
    delete block.dataset.line;
    block.replaceWith(wrapper);
    wrapper.append(block);
  }
  return template.content;
}

export function renderCopyButton(getText, label = "Copy") {
  const button = renderIconButton("copy", label, async () => {
    if (navigator.clipboard) await navigator.clipboard.writeText(getText());
    else copyWithoutHttps(getText());
    setChildren(button, renderIcon("check"));
    setTimeout(() => setChildren(button, renderIcon("copy")), 1500);
  });
  return button;
}

function copyWithoutHttps(value) {
  const field = document.body.appendChild(h("textarea.unseen", { value }));
  field.select();
  document.execCommand("copy");
  field.remove();
}

export function renderCode(text, language) {
  const element = h("code.code", text);
  if (text.length < MAX_RENDER_LENGTH)
    requestHtml(text, language).then((html) => html && setChildren(element, parseHtml(html)));
  return h("pre.text", { tabindex: 0 }, element);
}
