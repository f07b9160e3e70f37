// Renders a tool call's result according to its type.

import { buildRunPath, downloadFile, encodeBase64, sendRequest } from "./api.js";
import { renderDiff } from "./diff.js";
import { withErrorToast } from "./dialogs.js";
import { h, renderButton, renderExternalLink, renderFile, renderImage, setChildren } from "./dom.js";
import { convertToText } from "./format.js";
import { renderIcon } from "./icons.js";

const MAX_DISPLAY_LENGTH = 100000;
const MAX_LOG_DISPLAY_LENGTH = 1000000;

// Remove ANSI colour and cursor sequences.
const stripAnsi = (text) => text.replace(/\x1b\[[0-9;?]*[a-zA-Z]/g, "");

export function renderPlainText(text, maxLength = MAX_DISPLAY_LENGTH) {
  const block = h(
    "pre.text",
    { tabindex: 0 },
    text.slice(0, maxLength) || h("span.faint", "(empty)"),
  );
  const showAllButton = h(
    "button.button.quiet",
    { onclick: () => setChildren(block, text) },
    `Show all ${text.length.toLocaleString("en")} characters`,
  );
  if (text.length > maxLength) block.append("\n", showAllButton);
  return block;
}

export function updateLiveOutput(element, { liveEvents }) {
  if (element.lastRenderedEvent === liveEvents.at(-1)) return;
  element.lastRenderedEvent = liveEvents.at(-1);
  element.textContent = stripAnsi(
    liveEvents
      .map(({ text }) => text)
      .join("")
      .slice(-MAX_DISPLAY_LENGTH),
  );
  element.scrollTop = element.scrollHeight;
}

/** Render the result's non-text content, if any. A tool may put any value in `details`. */
export function renderRichResult({ run, result }) {
  const details = result.details ?? {};
  if (typeof details.diff === "string" && details.diff) return renderDiff(details.diff);
  if (
    Array.isArray(details.results) &&
    details.results.every((entry) => typeof entry?.url === "string")
  )
    return h("ol.hits", details.results.map(renderSearchResult));
  if (typeof details.screenshot === "string") return renderScreenshot(run, details);
  return (
    result.images &&
    h(
      ".pictures",
      result.images.map((file) => renderFile(file, "An image from the tool")),
    )
  );
}

export function renderResult(call) {
  const { output, details, images } = call.result;
  const richContent = renderRichResult(call);
  const exitLine = details?.exit_code === 0 && details.exit_line;
  const text = exitLine && output.endsWith(exitLine) ? output.slice(0, -exitLine.length) : output;
  const textBlock = (!richContent || images) && renderPlainText(stripAnsi(text));
  const hasLog = details?.has_log || (details?.is_partial && call.name === "run_command");
  return [textBlock, richContent, hasLog && textBlock && renderLogButtons(call, textBlock)];
}

/** Render the buttons for a command's complete output, which replaces `textBlock`. */
function renderLogButtons({ run, id }, textBlock) {
  const path = buildRunPath(run, "log", { call_id: id });
  const showLog = withErrorToast(async () => {
    const text = await (await sendRequest(path)).text();
    textBlock.replaceWith(renderPlainText(stripAnsi(text), MAX_LOG_DISPLAY_LENGTH));
    showButton.remove();
  });
  const showButton = renderButton("Show the whole log", showLog);
  const downloadLog = withErrorToast(() => downloadFile(path, `${id}.log`));
  return h(".remark.buttons", showButton, renderButton("Download the log", downloadLog));
}

function renderSearchResult({ title, url, snippet }) {
  const hostname = URL.canParse(url) ? new URL(url).hostname.replace(/^www\./, "") : "";
  return h(
    "li",
    h(
      "p.cut",
      renderExternalLink("", String(url), convertToText(title || url)),
      h("span.faint", hostname),
    ),
    h("p.cut.faint", convertToText(snippet ?? "")),
  );
}

function renderScreenshot(run, { screenshot: name, url }) {
  const container = h(".pictures");
  sendRequest(buildRunPath(run, "screenshot", { name }))
    .then(async (response) =>
      renderExternalLink(
        "",
        String(url),
        renderImage({ data: await encodeBase64(await response.blob()) }, `A screenshot of ${url}`),
      ),
    )
    .catch(() => h("p.faint", "The screenshot is not on this machine."))
    .then((content) => setChildren(container, content));
  return container;
}
