// The messages that a run imported with `history=`. They have no steps, so they can't be forked.

import { h, renderFile, renderIfChanged } from "../dom.js";
import { renderIcon } from "../icons.js";
import { renderCode } from "../rendering.js";
import { renderPlainText } from "../results.js";
import { StreamingMarkdown } from "../streaming-markdown.js";

/** Return the message list's items for `messages`. A call's result becomes a part of the call. */
export function buildImportedItems(messages = []) {
  const items = [];
  for (const message of messages) {
    if (message.role === "tool") items.at(-1).results.set(message.tool_call_id, message);
    else if (["user", "assistant"].includes(message.role))
      items.push({ kind: "imported", seq: 0, message, results: new Map() });
  }
  if (!items.length) return items;
  const notice = { iconName: "download", title: "Imported", severity: "", event: {} };
  const text = "The messages above came from an earlier conversation.";
  return [...items, { kind: "note", seq: 0, text, ...notice }];
}

const renderFiles = ({ files = [] }) =>
  h(
    ".chips",
    files.map((file) => renderFile(file)),
  );

export function renderImportedMessage({ message, results }) {
  const { role, text, tool_calls: calls = [] } = message;
  if (role === "user")
    return h("article.message", renderFiles(message), text && h(".bubble.plain", text));
  return h(
    "article.reply",
    new StreamingMarkdown(text).element,
    calls.map((call) => renderImportedCall(call, results.get(call.id))),
  );
}

function renderImportedCall({ name, arguments: argumentsText }, result) {
  const body = h(".card-body");
  const ontoggle = () =>
    renderIfChanged(body, true, () => [
      renderCode(argumentsText, "json"),
      renderPlainText(result.text ?? ""),
      renderFiles(result),
    ]);
  const heading = h(
    "summary",
    renderIcon("tool"),
    h("b", name),
    h("span.cut.gist", argumentsText.slice(0, 200)),
    renderIcon("right"),
  );
  return h(".card", h("details", { ontoggle }, heading, body));
}
