// The controls for a tool call that awaits the user's decision or answer.

import { escapeInvisible, renderArguments } from "./arguments.js";
import { renderField, showDialog, withErrorToast } from "./dialogs.js";
import { renderDiff } from "./diff.js";
import { createSubmitHandler, h, renderButton } from "./dom.js";
import { preserveText, storeValue } from "./drafts.js";
import { formatJson, formatTimestamp } from "./format.js";
import { parseJsonExactly } from "./json.js";
import { StreamingMarkdown } from "./streaming-markdown.js";
import { sendCommand } from "./socket.js";

/** `scope` names what an "always" approval covers. */
export function renderApproval(
  { call_id, run_id, name, reason, rule_error, preview, expires_at, arguments: callArguments = {} },
  scope = "chat",
) {
  const draftKey = `decision ${run_id} ${call_id}`;
  let pendingDecision = null;

  /** Send the call's one decision. Until that fails, another only waits for it. */
  async function sendDecision(type, fields) {
    const hasKeyboardFocus = document.activeElement.matches(":focus-visible");
    pendingDecision ??= sendCommand(type, run_id, { call_id, ...fields }).catch((error) => {
      pendingDecision = null;
      throw error;
    });
    await pendingDecision;
    storeValue(draftKey, null);
    // These buttons are about to be removed, so move the keyboard focus elsewhere.
    if (hasKeyboardFocus)
      setTimeout(() => document.querySelector(".composer textarea, .canvas button")?.focus());
  }

  if (reason === "question")
    return renderQuestion(String(callArguments.question), draftKey, sendDecision);
  const isInDoubt = reason === "in_doubt";
  const showEditDialog = () =>
    showDialog({
      title: `Edit the call of ${name}`,
      fields: renderField(
        "Arguments, as JSON",
        h("textarea.mono", {
          name: "text",
          rows: 10,
          value: formatJson(callArguments),
          spellcheck: "false",
        }),
      ),
      submitLabel: "Approve",
      onSubmit: ({ text }) => sendDecision("approve", { arguments: parseJsonExactly(text) }),
    });
  const denyCall = withErrorToast(() => sendDecision("deny", { reason: reasonInput.value }));
  const reasonInput = h("input", {
    onkeydown: ({ key, repeat }) => key === "Enter" && !repeat && denyCall(),
    placeholder: "Reason, if you deny it",
    "aria-label": "Reason for denying",
  });
  return h(
    ".approval",
    { role: "group", "aria-label": `Decide on ${name}` },
    h(
      "p",
      isInDoubt
        ? ["A crash cut off ", h("b", name), ", which may or may not have had its effect."]
        : ["Allow ", h("b", name), " to run?"],
      expires_at &&
        h("span.faint", ` It is denied unless approved by ${formatTimestamp(expires_at)}.`),
    ),
    rule_error ? h("p", "Its approval rule raised ", h("code", escapeInvisible(rule_error))) : null,
    renderArguments(callArguments),
    preview ? renderPreview(escapeInvisible(preview)) : null,
    h(
      ".buttons",
      renderButton(
        isInDoubt ? "Run it again" : "Approve",
        withErrorToast(() => sendDecision("approve")),
        { kind: "primary" },
      ),
      !isInDoubt &&
        renderButton(
          `Always in this ${scope}`,
          withErrorToast(() => sendDecision("approve", { always: true })),
        ),
      renderButton("Edit", showEditDialog),
      preserveText(reasonInput, draftKey),
      renderButton(isInDoubt ? "Don't" : "Deny", denyCall),
    ),
  );
}

function renderPreview(text) {
  const [summary, ...diffs] = text.split(/^(?=diff --git )/m);
  return [h("pre.text", summary.trim()), diffs.length > 0 && renderDiff(diffs.join(""), true)];
}

function renderQuestion(text, draftKey, sendDecision) {
  const input = h("input", {
    placeholder: "Your answer",
    "aria-label": "Your answer",
    required: true,
  });
  const onsubmit = createSubmitHandler(
    withErrorToast(() => sendDecision("answer", { text: input.value })),
  );
  return h(
    "form.approval",
    { onsubmit },
    new StreamingMarkdown(text).element,
    h(".buttons", preserveText(input, draftKey), h("button.button.primary", "Answer")),
  );
}
