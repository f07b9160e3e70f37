// The inspector panel, which shows the journal's data for the selected node.

import { showForkDialog } from "../actions.js";
import { buildRunPath, fetchJson } from "../api.js";
import { getCallStatus } from "../calls.js";
import {
  h,
  renderButton,
  renderIconButton,
  renderIfChanged,
  renderFile,
  renderSegmentedControl,
  renderSkeleton,
  setChildren,
} from "../dom.js";
import {
  buildPageLink,
  formatCost,
  formatDuration,
  formatJson,
  formatTimestamp,
  formatUsage,
  renderBadge,
  truncateToLine,
} from "../format.js";
import { renderIcon } from "../icons.js";
import { parseJsonExactly } from "../json.js";
import { renderCode, renderCopyButton } from "../rendering.js";
import { renderPlainText, renderRichResult, updateLiveOutput } from "../results.js";
import { buildLabel } from "./nodes.js";
import {
  renderCallHistory,
  renderJsonSection,
  renderProperties,
  renderRequestFailures,
  renderSection,
  renderTextSection,
} from "./sections.js";
import { getFanOutVersion, updateFanOutProgress, WORKFLOW_RENDERERS } from "./workflow-details.js";

const MAX_DISPLAYED_MESSAGES = 200;

export class Inspector {
  constructor(getViewModel, { onClose, revealStep }) {
    Object.assign(this, { getViewModel, revealStep });
    this.progressElement = h(".fan-out-progress");
    this.title = h(".title");
    this.body = h(".panel-body.inspector");
    this.liveElement = h("pre.text.output");
    const head = h(".bar", this.title, renderIconButton("close", "Close the details", onClose));
    this.element = h(
      "aside.panel",
      {
        hidden: true,
        "aria-label": "Details",
        onkeydown: ({ key }) => key === "Escape" && onClose(),
      },
      head,
      this.body,
    );
  }

  show(item) {
    this.item = item;
    this.element.hidden = !item;
    this.body.scrollTop = 0;
    setChildren(this.liveElement).lastRenderedEvent = null;
    this.update();
  }

  update() {
    if (!this.item) return;
    const viewModel = this.getViewModel(this.item.run);
    if (this.item.kind === "thinking")
      this.item =
        viewModel.items.find(({ kind, step }) => kind === "reply" && step === this.item.step) ??
        this.item;
    const { item } = this;
    const label = buildLabel(item, viewModel);
    const { iconName, title, role, status } = label;
    renderIfChanged(this.title, [iconName, title], () => [
      h(`span.symbol.is-${role}`, renderIcon(iconName)),
      h("h2.cut", title),
    ]);
    const version =
      item.kind === "group" ? getFanOutVersion(item, viewModel) : [item.version, status];
    const render =
      (viewModel.workflow && WORKFLOW_RENDERERS[item.kind]) || ITEM_RENDERERS[item.kind];
    renderIfChanged(this.body, [item.key, version], () => render(item, viewModel, this));
    if (item.kind === "group") updateFanOutProgress(this.progressElement, label);
    if (item.kind === "call") updateLiveOutput(this.liveElement, item);
    if (item.kind === "thinking")
      updateLiveOutput(this.liveElement, {
        liveEvents: viewModel.liveEvents.filter(({ text }) => text),
      });
  }
}

const ITEM_RENDERERS = {
  user: (item, viewModel) => [
    renderProperties({ Sent: formatTimestamp(item.at) }),
    renderTextSection("Text", item.text),
    item.images.length > 0 &&
      renderSection(
        "Files",
        h(
          ".pictures",
          item.images.map((file) => renderFile(file)),
        ),
      ),
    item === viewModel.items[0] && renderForkButton(item),
  ],

  thinking: (item, viewModel, { liveElement }) => renderSection("So far", liveElement),

  note: ({ at, text, source, event, failures }) => [
    renderProperties({
      When: formatTimestamp(at),
      Source: source && h("a", { href: buildPageLink("runs", source) }, source),
    }),
    failures
      ? renderRequestFailures(failures)
      : text && renderTextSection("Details", event.summary ?? text),
    renderJsonSection("Event", event),
  ],

  reply: (item) => [
    renderProperties({
      Model: item.model,
      Started: formatTimestamp(item.at - item.seconds),
      Took: formatDuration(item.seconds),
      Input: formatTokenCount(item.usage.input_tokens, item.usage.cached_tokens, "cached"),
      Output: formatTokenCount(item.usage.output_tokens, item.usage.reasoning_tokens, "reasoning"),
      Cost: formatCost(item.usage.cost),
      Finish: item.finish,
    }),
    item.notices.length > 0 &&
      renderSection(
        "On the way",
        item.notices.map((text) => h("p.remark", text)),
      ),
    item.reasoning && renderTextSection("Reasoning", item.reasoning),
    item.text && renderTextSection("Reply", item.text),
    item.calls.length > 0 &&
      renderJsonSection(
        "Tool calls",
        item.tool_calls.map(({ name, arguments: callArguments = {}, unreadable }) => ({
          name,
          arguments: unreadable ?? callArguments,
        })),
      ),
    renderRequest(item),
    renderForkButton(item),
  ],

  call(item, viewModel, { liveElement }) {
    const { result, attempts, children, seconds } = item;
    const richContent = result && renderRichResult(item);
    return [
      renderProperties({
        Status: renderBadge(...getCallStatus(item, viewModel.status)),
        Started: attempts[0] && formatTimestamp(attempts[0].at),
        Took: seconds !== null && formatDuration(seconds),
        Attempts: String(attempts.length),
        Spent: result?.usage && formatUsage(result.usage),
        [item.child ? "Sub-agent" : "Child runs"]:
          children.length > 0 &&
          children.map((id) => h("div", h("a", { href: buildPageLink("runs", id) }, id))),
        "Call id": item.id,
      }),
      item.originalArguments && renderJsonSection("The model's arguments", item.originalArguments),
      item.unreadable
        ? renderTextSection("Input", item.unreadable)
        : renderJsonSection("Input", item.arguments),
      result
        ? renderTextSection(result.outcome === "ok" ? "Output" : "Error", result.output)
        : attempts.length > 0 && renderSection("Output so far", liveElement),
      richContent && renderSection("Details", richContent),
      renderCallHistory(item),
      item.checks.length > 0 &&
        renderSection(
          "Guardrails",
          item.checks.map(({ guardrail, action, reason }) =>
            h("p.remark", h("b", guardrail), ` ${action}. ${reason ?? ""}`),
          ),
        ),
      renderForkButton(item),
    ];
  },
};

const formatTokenCount = (total = 0, subtotal, kind) =>
  `${total.toLocaleString("en")} tokens${subtotal ? ` (${subtotal.toLocaleString("en")} ${kind})` : ""}`;
const renderForkButton = ({ run, step }) =>
  renderButton(
    step ? `Fork after step ${step}` : "Fork from the start",
    () => showForkDialog(run, step, "runs"),
    { iconName: "fork" },
  );

function getRequestTitle({ is_cached, is_exact }) {
  if (is_cached) return "Request that middleware answered";
  return is_exact ? "Request as sent" : "Request, rebuilt from the journal";
}

function renderRequest({ run, step }) {
  const title = h("span", "Request");
  const content = h("div", renderSkeleton(3));
  const tools = h("span");
  fetchJson(buildRunPath(run, "request", { step })).then(
    (modelRequest) => {
      const { body_text: bodyText, instructions, tools: toolSpecs, messages } = modelRequest;
      const body = formatJson(
        bodyText ? parseJsonExactly(bodyText) : { instructions, tools: toolSpecs, messages },
      );
      setChildren(title, getRequestTitle(modelRequest));
      const views = {
        messages: () => renderMessages(modelRequest),
        body: () => renderPlainText(body),
      };
      const viewControl = renderSegmentedControl(
        "Form",
        { messages: "Messages", body: "JSON" },
        "messages",
        (view) => setChildren(content, views[view]()),
      );
      setChildren(
        tools,
        viewControl,
        renderCopyButton(() => bodyText ?? body, "Copy the request"),
      );
      setChildren(content, views.messages());
    },
    (error) => setChildren(content, h("p.remark.problem", error.message)),
  );
  return renderSection(title, content, tools);
}

function renderMessages({ instructions, tools, messages: allMessages }) {
  const renderCollapsible = (role, summary, renderContent) => {
    const element = h(
      "details.turn",
      h("summary", h("b", role), h("span.cut.faint", truncateToLine(summary))),
    );
    element.addEventListener("toggle", () => element.append(renderContent()), { once: true });
    return element;
  };
  const renderMessage = ({ role, text = "", tool_calls: calls = [], images = [] }) => {
    const fullText = [
      text,
      ...calls.map((call) => `${call.name}(${JSON.stringify(call.arguments ?? {})})`),
    ]
      .filter(Boolean)
      .join("\n");
    return renderCollapsible(role, fullText, () =>
      h(
        "div",
        renderPlainText(fullText),
        images.map((file) => renderFile(file)),
      ),
    );
  };
  return [
    instructions && renderCollapsible("system", instructions, () => renderPlainText(instructions)),
    tools.length > 0 &&
      renderCollapsible("tools", tools.map(({ name }) => name).join(", "), () =>
        renderCode(formatJson(tools), "json"),
      ),
    allMessages.length > MAX_DISPLAYED_MESSAGES &&
      h(
        "p.remark",
        `${allMessages.length - MAX_DISPLAYED_MESSAGES} earlier messages are in the JSON.`,
      ),
    allMessages.slice(-MAX_DISPLAYED_MESSAGES).map(renderMessage),
  ];
}
