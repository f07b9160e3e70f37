// The welcome page for a new chat.

import { fetchJson, streamServerEvents } from "../api.js";
import { withErrorToast } from "../dialogs.js";
import { h, renderButton, renderIfChanged, renderProgress, setChildren } from "../dom.js";
import { buildPageLink } from "../format.js";
import { renderHeader, setTitle } from "../header.js";
import { renderIcon } from "../icons.js";
import { discardRequestId, sendIdempotentCommand } from "../request-ids.js";
import { Composer } from "./composer.js";
import { WarmUp } from "./warm-up.js";

const EXAMPLES = [
  ["terminal", "Build an app", "Build a to-do list web app, start it, and give me the link."],
  [
    "edit",
    "Write and test code",
    "Write a Python function that parses Roman numerals, with tests, and run them.",
  ],
  [
    "search",
    "Research a question",
    "What is new in the latest release of Python? Name your sources.",
  ],
  ["globe", "Look something up", "Compare today's weather in Lisbon, Oslo and Tokyo."],
];

export function renderWelcomePage(config, signal) {
  const composer = new Composer(config, "", async ({ text, files, model }) => {
    const fields = { prompt: text, files, model, agent: composer.agent.name };
    const run = await sendIdempotentCommand("start", "", fields, ["id", "message_id"]);
    if (!signal.aborted) location.hash = buildPageLink("chat", run.id);
  });
  const warmUp = new WarmUp(composer, signal);
  const greeting = h(".greeting");
  const examples = h(".examples");
  const modelInfo = h(".about-model");
  const renderExample = ([iconName, title, text]) =>
    h(
      "button.example",
      { onclick: () => composer.setText(text) },
      h("b", renderIcon(iconName), title),
      h("span", text),
    );

  const downloadModel = withErrorToast(async () => {
    setChildren(modelInfo, h("p", h("i.spinner"), "Starting the download"));
    try {
      for await (const event of streamServerEvents("api/download", { method: "POST" })) {
        if (event.error) throw new Error(event.error.message);
        setChildren(
          modelInfo,
          event.total ? renderProgress(event) : h("p", h("i.spinner"), event.text),
        );
      }
    } finally {
      config.default = (await fetchJson("api/config")).default;
      modelInfo.renderedKey = null;
      renderContent();
    }
  });

  function renderContent() {
    warmUp.start();
    const { name, description, model, is_assistant: isAssistant } = composer.agent;
    const explicitModel = composer.model ?? model;
    setChildren(
      greeting,
      h("h1", isAssistant ? "What shall we get done?" : `Chat with ${name}`),
      !isAssistant && description && h("p.faint", description),
    );
    setChildren(examples, isAssistant && EXAMPLES.map(renderExample));
    renderIfChanged(modelInfo, explicitModel ?? "", () =>
      renderModelInfo(
        explicitModel && explicitModel !== config.default.spec
          ? { reason: `Using ${explicitModel}.` }
          : config.default,
        downloadModel,
      ),
    );
  }

  setTitle("");
  composer.onSelectionChange = renderContent;
  composer.onClear = () => discardRequestId("start", "");
  renderContent();
  return h(
    ".page",
    renderHeader(),
    h(".welcome", h(".column", greeting, composer.element, modelInfo, warmUp.element, examples)),
  );
}

function renderModelInfo({ reason, missing, error }, downloadModel) {
  if (error) return h("p.problem", { role: "alert" }, error);
  return [
    h("p", reason, missing && ` ${missing}.`),
    missing && renderButton("Download it now", downloadModel, { iconName: "download" }),
  ];
}
