// The parts of the inspector that an agent's calls and a workflow's steps share.

import { formatDecision } from "../calls.js";
import { h } from "../dom.js";
import { formatDuration, formatJson, formatTimestamp } from "../format.js";
import { renderCode, renderCopyButton } from "../rendering.js";
import { renderPlainText } from "../results.js";

export const renderProperties = (pairs) =>
  h(
    "dl.pairs",
    Object.entries(pairs).map(([name, value]) => value && [h("dt", name), h("dd", value)]),
  );
export const renderSection = (title, content, control) =>
  h("section", h(".part-head", h("h3", title), control), h(".well", content));
export const renderTextSection = (title, text) =>
  renderSection(
    title,
    renderPlainText(text),
    renderCopyButton(() => text, `Copy: ${title}`),
  );
export const renderJsonSection = (title, value) =>
  renderSection(
    title,
    renderCode(formatJson(value), "json"),
    renderCopyButton(() => formatJson(value), `Copy: ${title}`),
  );

/** Render a call's attempts, if one was repeated or cut off, and the decisions on it. */
export const renderCallHistory = ({ attempts, decisions }) => [
  (attempts.length > 1 || attempts[0]?.crashed) &&
    renderSection("Attempts", attempts.map(renderAttempt)),
  decisions.length > 0 &&
    renderSection(
      "Decisions",
      decisions.map((event) => h("p.remark", formatDecision(event))),
    ),
];

export const renderRequestFailures = (failures) =>
  renderSection(
    "Attempts",
    failures.map(({ at, seconds = 0, reason }, index) =>
      renderAttempt({ at: at - seconds, seconds, error: reason }, index),
    ),
  );

function renderAttempt({ at, seconds, error, crashed }, index) {
  let outcome = "is under way";
  if (crashed) outcome = "was cut off by a crash, so its effect is in doubt";
  else if (seconds === null) outcome = "was interrupted";
  else if (seconds >= 0) outcome = `took ${formatDuration(seconds)}`;
  return h(
    "p.remark",
    h("b", `${index + 1}. `),
    `${formatTimestamp(at)}, ${outcome}`,
    error && h("span.problem", error),
  );
}
