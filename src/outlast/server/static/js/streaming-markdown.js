// Streaming Markdown. New text appears immediately as plain text, and is rendered shortly after.

import { coalesceCalls, h, setChildren } from "./dom.js";
import { MAX_RENDER_LENGTH, parseHtml, requestHtml } from "./rendering.js";

const RENDER_DELAY_MS = 40;
// Rendering this would give the links in earlier blocks a truncated address.
const UNFINISHED_LINK_DEFINITION = /(?<=^|[\r\n]) {0,3}\[[^\]\r\n]+\]:[^\r\n]*$/;

export class StreamingMarkdown {
  element = h(".prose");
  text = "";
  #blockHtml = []; // the HTML of each displayed block
  #stablePrefix = { blocks: 0, length: 0 }; // the prefix that appended text cannot change
  #tail = null;
  #isComplete = false;

  constructor(text = "") {
    this.setMarkdown(text);
  }

  /** Set the text. Until `isComplete`, only the text after the stable prefix is re-rendered. */
  setMarkdown(text, isComplete = true) {
    if (text === this.text && isComplete === this.#isComplete) return;
    if (!text.startsWith(this.text)) this.#clear();
    this.#appendPlainText(text.slice(this.text.length));
    this.text = text;
    this.#isComplete = isComplete;
    if (text) this.#render();
  }

  #clear() {
    setChildren(this.element);
    this.text = "";
    this.#blockHtml = [];
    this.#stablePrefix = { blocks: 0, length: 0 };
    this.#tail = null;
  }

  #appendPlainText(text) {
    if (!text) return;
    if (!this.#tail) {
      const block = this.element.lastElementChild ?? this.element.appendChild(h("p"));
      const end = [...block.querySelectorAll("p, li, td, pre code")].at(-1) ?? block;
      this.#tail = end.appendChild(h("span.plain"));
    }
    this.#tail.append(text);
  }

  #render = coalesceCalls(async () => {
    const text = this.#isComplete ? this.text : this.text.replace(UNFINISHED_LINK_DEFINITION, "");
    const stablePrefix = this.#stablePrefix;
    const skippedPrefix =
      this.#isComplete && text.length < MAX_RENDER_LENGTH ? { blocks: 0, length: 0 } : stablePrefix;
    const remainingText = text.slice(skippedPrefix.length);
    const html = remainingText.length < MAX_RENDER_LENGTH ? await requestHtml(remainingText) : null;
    if (html == null || this.#stablePrefix !== stablePrefix) return;
    const blocks = [...parseHtml(html).children];
    // The last block may still merge with the previous one, so neither is stable.
    const lines = remainingText.split(/(?<=\n|\r(?!\n))/, Number(blocks.at(-2)?.dataset.line ?? 0));
    this.#stablePrefix = {
      blocks: skippedPrefix.blocks + Math.max(blocks.length - 2, 0),
      length: skippedPrefix.length + lines.join("").length,
    };
    this.#replaceBlocks(blocks, skippedPrefix.blocks);
    if (!this.#isComplete || this.text !== text)
      this.#appendPlainText(text.slice(-80).match(/[ \t]*$/)[0] + this.text.slice(text.length));
    await new Promise((resolve) =>
      setTimeout(resolve, RENDER_DELAY_MS + remainingText.length / 100),
    );
  });

  /** Replace only the changed blocks, preserving selections and scroll positions in the others. */
  #replaceBlocks(blocks, firstIndex) {
    this.#tail?.remove();
    this.#tail = null;
    for (const block of blocks) delete block.dataset.line;
    const blockHtml = [
      ...this.#blockHtml.slice(0, firstIndex),
      ...blocks.map((block) => block.outerHTML),
    ];
    let unchangedCount = firstIndex;
    while (
      unchangedCount < blockHtml.length &&
      blockHtml[unchangedCount] === this.#blockHtml[unchangedCount]
    )
      unchangedCount++;
    while (this.element.children[unchangedCount]) this.element.lastElementChild.remove();
    this.element.append(...blocks.slice(unchangedCount - firstIndex));
    this.#blockHtml = blockHtml;
  }
}
