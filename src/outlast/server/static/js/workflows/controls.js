// The controls that start a workflow, send it a signal, and redo its steps.

import { renderField, showDialog } from "../dialogs.js";
import { h, renderButton, setChildren } from "../dom.js";
import { buildPageLink, formatShortTime } from "../format.js";
import { parseJsonExactly } from "../json.js";
import { sendIdempotentCommand } from "../request-ids.js";
import { sendCommand } from "../socket.js";

const renderJsonField = (label, name, placeholder, value) =>
  renderField(
    label,
    h("textarea.mono", { name, rows: 6, placeholder, value, spellcheck: "false" }),
  );

const openRun = ({ id }) => (location.hash = buildPageLink("runs", id));

export function showStartDialog(workflows) {
  const description = h("p.faint", workflows[0].description);
  const onchange = ({ target }) =>
    setChildren(description, workflows[target.selectedIndex].description);
  const options = workflows.map(({ name }) => h("option", { value: name }, name));
  showDialog({
    title: "Start a workflow",
    fields: [
      renderField("Workflow", h("select", { name: "agent", onchange }, options)),
      description,
      renderJsonField("Input, as JSON", "prompt", "Empty for no input"),
    ],
    submitLabel: "Start",
    // The server parses the text as the workflow's input type.
    onSubmit: async (fields) => openRun(await sendIdempotentCommand("start", "", fields)),
  });
}

/** Render the button for a fork with the steps before `number`. With `input`, that is editable. */
export function renderRedoButton(id, number, input) {
  const title = input ? "Redo from the start" : `Redo from step ${number}`;
  return renderButton(title, () => showRedoDialog(title, id, number, input), { iconName: "fork" });
}

const showRedoDialog = (title, id, number, input) =>
  showDialog({
    title,
    text: input
      ? "A new run executes every step again. This one is untouched."
      : "A new run keeps the earlier steps' results, and executes this step and the later ones again. This one is untouched.",
    fields: input && renderJsonField("Input, as JSON", "message", "The same", input),
    submitLabel: "Redo",
    async onSubmit({ message }) {
      const isChanged = message?.trim() && message !== input;
      const fields = { step: number - 1, message: isChanged ? message : undefined };
      openRun(await sendIdempotentCommand("fork", id, fields));
    },
  });

function parseSignalValue(text) {
  try {
    return text.trim() ? parseJsonExactly(text) : null;
  } catch (error) {
    throw new Error(`The value is not JSON. Put text in double quotes. (${error.message})`);
  }
}

/** The key makes a retry, or a second tab that answers the same wait, add no signal. */
const showSignalDialog = ({ run, id, name, version }) =>
  showDialog({
    title: `Send the signal ${name}`,
    fields: renderJsonField("Value, as JSON", "text", "Empty for null"),
    submitLabel: "Send",
    onSubmit: ({ text }) =>
      sendCommand("signal", run, {
        name,
        value: parseSignalValue(text),
        idempotency_key: `${id}-${version}`,
      }),
  });

export const renderSignalPrompt = (step) =>
  h(
    ".approval.signal-prompt",
    { role: "group", "aria-label": `Signal ${step.name}` },
    h(
      "p",
      "Waiting for the signal ",
      h("b", step.name),
      step.wakeAt && h("span.faint", ` until ${formatShortTime(step.wakeAt)}`),
    ),
    renderButton("Send the signal", () => showSignalDialog(step), {
      kind: "primary",
      iconName: "signal",
    }),
  );

/** Return up to `limit` open waits for a signal, in the run and in its waiting child runs. */
export function listSignalWaits(viewModel, getViewModel, limit) {
  const waits = [];
  for (const call of viewModel.openCalls) {
    if (waits.length >= limit) break;
    const child = call.childWait?.needsInput && getViewModel(call.child);
    if (child) waits.push(...listSignalWaits(child, getViewModel, limit - waits.length));
    else if (call.stepKind === "signal") waits.push(call);
  }
  return waits;
}
