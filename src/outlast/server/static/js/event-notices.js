// Builds the notices for events other than messages, replies and tool calls.
// A `quiet` notice is omitted from the chat.

import { buildPageLink, pluralize } from "./format.js";

const createNotice = (iconName, title, text = "", severity = "", extraFields = {}) => ({
  iconName,
  title,
  text,
  severity,
  ...extraFields,
});
const QUIET = { quiet: true };

// By a verdict's `code`. A run without an error does not show that its result is right.
const EVIDENCE_LABELS = new Map([
  ["ran_without_error", ["shield", "Ran without error", ""]],
  ["page_without_error", ["shield", "Opened in the browser without error", ""]],
  ["examples_matched", ["verified", "Matched your examples", "good"]],
]);
const DEFAULT_EVIDENCE_LABEL = ["verified", "Verified", "good"];

export function buildEventNotice(event, viewModel) {
  switch (event.type) {
    case "run_resumed":
      return (
        event.after_crash &&
        createNotice(
          "bolt",
          "Resumed after a crash",
          "Its process ended, and it went on from the journal.",
          "warn",
        )
      );
    case "run_forked":
      return createNotice("fork", `Forked at step ${event.step}`, `from run ${event.source}`, "", {
        source: event.source,
        href: buildPageLink("chat", event.source),
      });
    case "run_finished":
      return {
        failed: createNotice("alert", "Failed", event.reason, "bad"),
        stopped: createNotice("stop", "Stopped", event.reason, "warn"),
        cancelled: createNotice("stop", "Cancelled"),
      }[event.status];
    case "model_replied": {
      const pdfCount = event.reply.converted_pdfs?.length;
      if (pdfCount && !event.reply.omitted_images) {
        const reason = `${event.reply.model} refused the PDF format, so it sees no figures.`;
        return createNotice("alert", `${pluralize(pdfCount, "PDF")} sent as text`, reason, "warn");
      }
      const imageCount = event.reply.omitted_images?.length;
      const text = `${event.reply.model} refused ${imageCount === 1 ? "it" : "them"}, and got a note instead.`;
      return (
        imageCount &&
        createNotice("alert", `${pluralize(imageCount, "image")} omitted`, text, "warn")
      );
    }
    case "signal_sent":
      return (
        !viewModel.isWaitingForSignal(event.name) &&
        createNotice("signal", `Signal ${event.name} buffered`, event.value)
      );
    case "handed_off":
      return createNotice("agents", `Handed to ${event.agent}`);
    case "agent_set":
      return viewModel.setup && buildSetupNotice(viewModel.setup, event.setup);
    case "compacted":
      return createNotice(
        "shrink",
        "Context compacted",
        event.summary
          ? `${pluralize(event.turns, "turn")} became a summary.`
          : "Old tool output was cleared.",
      );
    case "nudged":
      return event.cause === "aside"
        ? createNotice("info", "Told the model", event.text)
        : createNotice("info", "Nudged the model", event.text, "", QUIET);
    // These two belong to a guardrail. A call's own events are shown with the call.
    case "child_run_started":
      return createNotice("agents", "A guardrail started a run", event.child, "", {
        children: [event.child],
        ...QUIET,
      });
    case "approval_requested": {
      const [{ name, run_id: runId }] = event.pending;
      return createNotice("shield", `${name} needs a decision`, `in run ${runId}`, "warn", {
        href: buildPageLink("chat", runId),
      });
    }
    case "checked":
      return buildVerdictNotice(event);
  }
}

/** Build the notice for one model's consecutive `request_failed` events. */
export function buildFailureNotice(failures) {
  const { model, reason, delay, fallback } = failures.at(-1);
  let title = `${model} failed${failures.length > 1 ? ` ${failures.length} times` : ""}`;
  if (fallback) title += `, so ${fallback} took over`;
  else if (delay !== undefined) title += ", and was retried";
  // The notice of the failed run repeats a single failure.
  const quiet = failures.length === 1 && !fallback && delay === undefined;
  return createNotice("alert", title, reason, "warn", { failures, quiet });
}

function buildSetupNotice(before, after) {
  const [model] = after.models;
  if (model.spec !== before.models[0].spec)
    return createNotice("spark", "Model changed", model.spec);
  return (
    before.agent === after.agent &&
    createNotice("tool", "Setup changed", "Its instructions or tools are new.", "", QUIET)
  );
}

function buildVerdictNotice({ guardrail, subject, action, reason, verified, code }) {
  if (action === "stop")
    return createNotice("shield", `${guardrail} stopped the run`, reason, "bad", QUIET);
  if (action === "replace")
    return createNotice("shield", `${guardrail} replaced the ${subject}`, reason, "", {
      quiet: subject === "answer",
    });
  if (action === "revise")
    return createNotice(
      "shield",
      `${guardrail} ${subject === "prompt" ? "added a note" : "sent it back"}`,
      reason,
      "warn",
    );
  if (verified) {
    const [iconName, title, severity] = EVIDENCE_LABELS.get(code) ?? DEFAULT_EVIDENCE_LABEL;
    return createNotice(iconName, title, reason, severity);
  }
  if (verified === false) return createNotice("shield", "Not verified", reason, "warn");
  return createNotice("shield", `${guardrail} passed`, `the ${subject}`, "", QUIET);
}
