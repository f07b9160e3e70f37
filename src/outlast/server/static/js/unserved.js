// The notice for a run or a schedule that this server can't drive, with the command that can.

import { h, renderInlineCode } from "./dom.js";
import { renderIcon } from "./icons.js";
import { renderCopyButton } from "./rendering.js";

const MISSING_INPUT_HINTS = {
  agent: "No file is known for it, so put its file and name in place of `FILE.py:NAME`.",
  deps: "It was started with `deps`. If its file does not pass them, use `runtime.resume` instead.",
  journal: "`OUTLAST_JOURNAL` must be the URL of this server's PostgreSQL journal.",
};
const NEXT_ACTIONS = {
  completed: "A message is only recorded here. To have it answered, run:",
  waiting: "A decision, message or signal is only recorded here. To continue afterwards, run:",
};

/** Return the notice for a root run that no process drives and whose agent is not served. */
export function renderUnservedNotice(info) {
  if (!info.resume_command || info.status === "running") return null;
  const nextAction = info.is_sleeping
    ? "Its timer does not fire here. Once it is due, run:"
    : (NEXT_ACTIONS[info.status] ?? "To continue this run, use:");
  const subject = `${info.is_workflow ? "workflow" : "agent"} “${info.agent}”`;
  return renderCommandNotice(
    `This server does not serve this run's ${subject}. ${nextAction}`,
    info.resume_command,
  );
}

export const renderCommandNotice = (explanation, { text, missing }) =>
  h(
    ".unserved",
    { role: "note" },
    renderIcon("terminal"),
    h("p", explanation),
    h(
      ".command",
      h("code", text),
      renderCopyButton(() => text, "Copy the command"),
    ),
    missing.map((name) => h("p.faint", renderInlineCode(MISSING_INPUT_HINTS[name]))),
  );
