// Renders a call's arguments in full, so that the user sees exactly what runs.

import { h } from "./dom.js";
import { formatJson } from "./format.js";
import { renderCode } from "./rendering.js";

const INVISIBLE_CHARACTER =
  /(?![\n\t ])[\p{Cc}\p{Cf}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/gu;

/** Escape invisible and direction-changing characters, and spaces other than U+0020. */
export const escapeInvisible = (text) =>
  text.replace(INVISIBLE_CHARACTER, (character) => {
    const digits = character.codePointAt(0).toString(16).padStart(4, "0");
    return digits.length > 4 ? `\\u{${digits}}` : `\\u${digits}`;
  });

/** Render a command, and each string that JSON would escape, as text. The rest is JSON. */
export function renderArguments(callArguments) {
  const isText = ([name, value]) =>
    typeof value === "string" && (name === "command" || /[\n"\\]/.test(value));
  const { text = [], json = [] } = Object.groupBy(Object.entries(callArguments), (entry) =>
    isText(entry) ? "text" : "json",
  );
  const otherArguments = Object.fromEntries(json);
  const showsJson = json.length > 0 || text.length === 0;
  return h(
    ".arguments",
    text.filter(([name]) => name === "command").map(renderText),
    showsJson && renderCode(escapeInvisible(formatJson(otherArguments)), "json"),
    [...text.filter(([name]) => name !== "command"), ...findNestedTexts(json)].map(renderText),
  );
}

/** Return `[path, text]` for each multi-line string within the values of `entries`. */
const findNestedTexts = (entries, prefix = "") =>
  entries.flatMap(([name, value]) => {
    if (typeof value === "string") return value.includes("\n") ? [[prefix + name, value]] : [];
    return findNestedTexts(Object.entries(value ?? {}), `${prefix}${name}.`);
  });

const renderText = ([name, text]) =>
  h(
    ".argument",
    h("span.faint", escapeInvisible(name)),
    renderCode(escapeInvisible(text), name === "command" ? "bash" : ""),
  );
