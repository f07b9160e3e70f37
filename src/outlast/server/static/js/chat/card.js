// The chat's card for one tool call, updated as the call progresses.

import { renderApproval } from "../approval.js";
import { renderArguments } from "../arguments.js";
import {
  formatDecision,
  getCallStatus,
  getIconName,
  summarizeArguments,
} from "../calls.js";
import { renderElapsedTime } from "../clock.js";
import { h, renderIfChanged, throttleToFrame } from "../dom.js";
import { formatDuration, renderBadge } from "../format.js";
import { renderIcon } from "../icons.js";
import { renderCode } from "../rendering.js";
import { renderResult, updateLiveOutput } from "../results.js";
import { watchRun } from "../socket.js";
import { StreamingMarkdown } from "../streaming-markdown.js";
import { StepList } from "./step-list.js";

export class ToolCallCard {
  #childElements = new Map();
  #wasToggled = false;

  /** `createMessageList` builds the message list for a sub-agent's view model. */
  constructor(call, viewModel, signal, createMessageList) {
    Object.assign(this, { call, viewModel, signal, createMessageList });
    this.head = h("summary", { onclick: () => (this.#wasToggled = true) });
    this.body = h(".card-body");
    this.approvals = h(".card-waiting");
    this.userInput = h(".card-input");
    this.output = h("pre.text.output");
    this.details = h("details", { ontoggle: () => this.update() }, this.head, this.body);
    this.element = h(".card", this.details, this.userInput, this.approvals);
  }

  /** Re-render the card. Return true once the call has a result and needs no more updates. */
  update() {
    const { call } = this;
    const [status, statusLabel] = getCallStatus(call, this.viewModel.status);
    this.element.dataset.status = status;
    renderIfChanged(this.head, [call.version, status], () =>
      this.#renderHeading(status, statusLabel),
    );
    renderIfChanged(this.approvals, call.pending, () =>
      call.pending.map((item) => renderApproval(item)),
    );
    renderIfChanged(this.userInput, call.decisions.length, () =>
      call.decisions.map((decision) => renderUserInput(call, decision)),
    );
    if (!this.#wasToggled) this.details.open = this.#shouldExpand(status);
    if (this.details.open) {
      renderIfChanged(this.body, call.version, () => this.#renderContent());
      updateLiveOutput(this.output, call);
    }
    return Boolean(call.result);
  }

  #shouldExpand(status) {
    const { result, liveEvents, children } = this.call;
    const { diff, results, screenshot, exit_code } = result?.details ?? {};
    if (this.call.hasChildInput) return true;
    if (children.length) return ["running", "waiting", "sleeping"].includes(status);
    return Boolean(
      liveEvents.length ||
      diff ||
      results ||
      screenshot ||
      exit_code !== undefined ||
      result?.details?.is_partial ||
      result?.images ||
      result?.outcome === "error",
    );
  }

  #renderHeading(status, statusLabel) {
    const { seconds } = this.call;
    const startedAt = this.call.attempts.at(-1)?.at;
    const indicator =
      {
        running: h("i.spinner", { role: "img", "aria-label": statusLabel }),
        completed: renderIcon("check"),
      }[status] ?? renderBadge(status, statusLabel);
    return [
      renderIcon(getIconName(this.call)),
      h("b", this.call.name),
      h("span.cut.gist", summarizeArguments(this.call)),
      status === "completed" && seconds !== null && h("span.faint.took", formatDuration(seconds)),
      status === "running" && startedAt && h("span.faint.took", renderElapsedTime(startedAt)),
      indicator,
      renderIcon("right"),
    ];
  }

  #renderContent() {
    const { call } = this;
    const hasRichResult =
      call.result?.details?.diff ||
      call.result?.details?.results ||
      call.result?.details?.screenshot;
    const input =
      call.unreadable == null ? renderArguments(call.arguments) : renderCode(call.unreadable, "json");
    const notices = [
      ...(call.isRewritten ? ["Middleware changed this call."] : []),
      ...call.decisions.map(formatDecision),
      ...call.checks
        .filter(({ action }) => action !== "pass")
        .map(({ guardrail, reason }) => `${guardrail}: ${reason}`),
      ...call.attempts.flatMap(({ error, crashed }, index) => {
        if (crashed) return `Attempt ${index + 1} was cut off by a crash.`;
        const wasRetried = index < call.attempts.length - 1;
        return error && wasRetried ? `Attempt ${index + 1} failed: ${error}` : [];
      }),
    ];
    const content = [
      !call.child && !hasRichResult && input,
      call.children.map((id) => this.#renderChildRun(id)),
      !call.child && (call.result ? renderResult(call) : this.output),
    ];
    return [content, notices.map((text) => h("p.remark", text))];
  }

  #renderChildRun(id) {
    if (!this.#childElements.has(id)) {
      const element = h(".child-run");
      let list = null;
      const updateList = () => {
        if (!viewModel.isLoaded) return;
        list ??= viewModel.workflow ? new StepList(viewModel) : this.createMessageList(viewModel);
        if (!element.firstChild) element.append(list.element);
        list.update();
      };
      const viewModel = watchRun(id, throttleToFrame(updateList), this.signal);
      this.#childElements.set(id, element);
    }
    return this.#childElements.get(id);
  }
}

/** Render what the user wrote in a decision: an answer after its question, or a denial's reason. */
function renderUserInput(call, { answer, attachments, reason, expired }) {
  if (answer != null)
    return [
      new StreamingMarkdown(String(call.arguments.question ?? "")).element,
      h(".bubble.plain", attachments?.user_text ?? answer),
    ];
  return reason && !expired && h(".bubble.plain", h("span.faint", "Denied: "), reason);
}
