// Renders a unified diff with line numbers and syntax highlighting.

import { h, setChildren } from "./dom.js";
import { parseHtml, requestHtml } from "./rendering.js";

const MAX_DIFF_LINES = 2000;

async function highlightLines(spans, file) {
  const html = await requestHtml(
    spans.map((span) => span.textContent).join("\n"),
    file.split("/").at(-1),
  );
  // No tag spans two lines, so the HTML can be split at newlines.
  const lines = html?.split("\n") ?? [];
  if (lines.length - spans.length <= 1)
    spans.forEach((span, index) => lines[index] && setChildren(span, parseHtml(lines[index])));
}

export function renderDiff(text, showFileNames = false) {
  const lines = text.replace(/\n$/, "").split("\n");
  const rows = [];
  const spansByFile = new Map();
  let file = "";
  let lineNumber = 0;
  let remainingHunkLines = 0;
  for (const line of lines.slice(0, MAX_DIFF_LINES)) {
    const hunk = line.match(/^@@ -\d+(?:,(\d+))? \+(\d+)(?:,(\d+))? @@/);
    if (hunk) {
      [lineNumber, remainingHunkLines] = [
        Number(hunk[2]),
        Number(hunk[1] ?? 1) + Number(hunk[3] ?? 1),
      ];
      if (rows.length && !rows.at(-1).matches(".name")) rows.push(h(".gap", h("i", "⋯")));
    } else if (remainingHunkLines > 0 && /^[-+ ]/.test(line)) {
      remainingHunkLines -= line[0] === " " ? 2 : 1;
      const kind = { "+": "added", "-": "removed", " ": "kept" }[line[0]];
      rows.push(
        h(
          `.${kind}`,
          h("i", kind === "removed" ? "" : lineNumber++),
          h("span.code", line.slice(1)),
        ),
      );
      if (!spansByFile.has(file)) spansByFile.set(file, []);
      spansByFile.get(file).push(rows.at(-1).lastChild);
    } else if (/^(---|\+\+\+) /.test(line)) {
      const name = line.slice(4).replace(/^[ab]\//, "");
      if (name !== "/dev/null") file = name;
      if (showFileNames && name !== "/dev/null" && rows.at(-1)?.textContent !== name)
        rows.push(h(".name", name));
    } else if (!/^(\\|diff |index )/.test(line)) rows.push(h(".gap", h("i"), line));
  }
  if (lines.length > MAX_DIFF_LINES)
    rows.push(h(".gap", h("i", "⋯"), `${lines.length - MAX_DIFF_LINES} more lines`));
  spansByFile.forEach(highlightLines);
  return h(".diff", { tabindex: 0 }, h(".diff-lines", rows));
}
