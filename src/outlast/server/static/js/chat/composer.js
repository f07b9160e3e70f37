// The message input, with attachments and the agent and model selectors.

import { encodeBase64 } from "../api.js";
import { renderField, showDialog, withErrorToast } from "../dialogs.js";
import { h, renderIconButton, renderIfChanged, renderImage, setChildren } from "../dom.js";
import { formatBytes, isActive } from "../format.js";
import { renderIcon } from "../icons.js";
import { getMessageDraft } from "./message-draft.js";

const MAX_ATTACHMENT_BYTES = 32 << 20;
const CUSTOM_MODEL_LABEL = "Another model…";

export class Composer {
  onSelectionChange = () => {};
  onClear = () => {};
  #info = null;
  #renderedFiles = null;

  constructor(config, id, send, stop) {
    Object.assign(this, { config, send, stop, draft: getMessageDraft(id) });
    this.input = h("textarea", {
      rows: 1,
      "aria-label": "Message",
      "data-focus": matchMedia("(pointer: fine)").matches,
      oninput: () => this.#handleInput(),
      onkeydown: (event) => this.#handleKeyDown(event),
      onpaste: (event) =>
        event.clipboardData.types.includes("text/plain") ||
        this.#addFiles(event.clipboardData.files),
    });
    const fileInput = h("input", {
      type: "file",
      multiple: true,
      hidden: true,
      onchange: () => this.#addFiles(fileInput.files).then(() => (fileInput.value = "")),
    });
    this.chips = h(".chips");
    this.models = h("select.pick", { "aria-label": "Model", onchange: () => this.#chooseModel() });
    this.stopButton = renderIconButton("stop", "Stop", () => stop());
    this.sendButton = renderIconButton("send", "Send", () => this.#submit());
    const attachButton = renderIconButton("attach", "Attach files", () => fileInput.click());
    const tools = h(
      ".composer-tools",
      attachButton,
      !id && this.#renderAgentPicker(),
      this.models,
      h(".grow"),
      this.stopButton,
      this.sendButton,
    );
    const ondrop = (event) => {
      if (event.dataTransfer.files.length) event.preventDefault();
      this.#addFiles(event.dataTransfer.files);
    };
    this.element = h(
      ".composer",
      { ondrop, ondragover: (event) => event.preventDefault() },
      this.chips,
      this.input,
      tools,
      fileInput,
    );
    this.draft.onChange = () => this.#renderDraft();
    this.#renderDraft();
  }

  get agent() {
    const { agents } = this.config;
    return agents.find(({ name }) => name === this.draft.agentName) ?? agents[0] ?? { name: "" };
  }

  get model() {
    return this.draft.model;
  }

  update(info) {
    const previousInfo = this.#info;
    this.#info = info;
    if (this.model === info.model) this.draft.update({ model: null });
    if (previousInfo?.model !== info.model) this.#renderModelOptions();
    if (previousInfo?.status !== info.status) this.#updateControls();
  }

  setText(text) {
    this.draft.update({ text });
    this.input.focus();
  }

  #renderAgentPicker() {
    const { agents } = this.config;
    const onchange = ({ target }) => {
      this.draft.update({ agentName: agents[target.selectedIndex].name });
      this.onSelectionChange();
    };
    return (
      agents.length > 1 &&
      h(
        "select.pick",
        { "aria-label": "Agent", onchange },
        agents.map(({ name }) => h("option", { selected: name === this.agent.name }, name)),
      )
    );
  }

  get #defaultModel() {
    return this.#info?.model || this.agent.model || this.config.default.spec || "No model";
  }

  #renderModelOptions() {
    const selectedSpec = this.model ?? this.#defaultModel;
    const specs = new Set([this.#defaultModel, selectedSpec, ...this.config.models]);
    renderIfChanged(this.models, [...specs], () =>
      [...specs, CUSTOM_MODEL_LABEL].map((spec) => h("option", spec)),
    );
    this.models.value = selectedSpec;
  }

  #chooseModel() {
    const selectModel = ({ spec }) => {
      this.draft.update({ model: spec.trim() === this.#defaultModel ? null : spec.trim() || null });
      this.onSelectionChange();
    };
    if (this.models.value !== CUSTOM_MODEL_LABEL) return selectModel({ spec: this.models.value });
    this.#renderModelOptions();
    const input = h("input", {
      name: "spec",
      placeholder: "provider/name",
      required: true,
      autocomplete: "off",
    });
    showDialog({
      title: "Use another model",
      text: "Its key comes from the server's environment.",
      fields: renderField("Model", input),
      submitLabel: "Use it",
      onSubmit: selectModel,
    });
  }

  #addFiles = withErrorToast(async (fileList) => {
    for (const file of [...fileList]) {
      const totalSize = this.draft.files.reduce((sum, { size }) => sum + size, file.size);
      if (totalSize > MAX_ATTACHMENT_BYTES)
        throw new Error(
          `${file.name} is too large: a message takes up to ${MAX_ATTACHMENT_BYTES >> 20} MB of files.`,
        );
      const data = await encodeBase64(file);
      const attachment = { name: file.name, size: file.size, media_type: file.type, data };
      this.draft.update({ files: [...this.draft.files, attachment] });
    }
  });

  #renderFiles() {
    const renderChip = (file) => {
      const removeFile = () =>
        this.draft.update({ files: this.draft.files.filter((other) => other !== file) });
      const thumbnail = file.media_type.startsWith("image/")
        ? renderImage(file, "")
        : renderIcon("file");
      return h(
        ".chip",
        thumbnail,
        h("span.cut", file.name),
        h("span.faint", formatBytes(file.size)),
        renderIconButton("close", `Remove ${file.name}`, removeFile),
      );
    };
    this.#renderedFiles = this.draft.files;
    setChildren(this.chips, this.draft.files.map(renderChip));
  }

  #handleKeyDown(event) {
    if (event.key === "Escape" && !event.repeat && isActive(this.#info?.status)) this.stop();
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    if (!event.repeat) this.#submit();
  }

  #handleInput() {
    this.draft.update({ text: this.input.value });
    if (!this.input.value) this.onClear();
  }

  #renderDraft() {
    const { text, files } = this.draft;
    if (this.input.value !== text) this.input.value = text;
    if (this.#renderedFiles !== files) this.#renderFiles();
    this.#renderModelOptions();
    this.#updateControls();
  }

  #updateControls() {
    const status = this.#info?.status;
    const isEmpty = !this.draft.text.trim() && !this.draft.files.length;
    // A fallback for browsers without CSS field-sizing.
    this.input.rows = this.input.value.split("\n", 10).length;
    this.stopButton.hidden = !isActive(status) && status !== "waiting";
    this.sendButton.hidden = isEmpty && !this.stopButton.hidden;
    this.sendButton.disabled = isEmpty || this.draft.isSending;
    this.input.placeholder = isActive(status)
      ? "Send a correction while it works"
      : `Message ${this.#info?.agent ?? this.agent.name}`;
  }

  #submit = withErrorToast(async () => {
    if (!this.sendButton.disabled) await this.draft.submit(this.send);
  });
}
