// A chat's unsent message. It outlives its page, since a send may finish after a navigation.

import { readStoredValue, storeValue } from "../drafts.js";

const drafts = new Map();

export const getMessageDraft = (chatId) =>
  drafts.get(chatId) ?? drafts.set(chatId, new MessageDraft(chatId)).get(chatId);

class MessageDraft {
  isSending = false;
  onChange = () => {};
  #chatId;

  constructor(chatId) {
    this.#chatId = chatId;
    this.text = this.#readField("text") ?? "";
    this.files = this.#readField("files") ?? [];
    this.model = this.#readField("model"); // null keeps the current model
    this.agentName = this.#readField("agentName");
  }

  #getKey = (name) => `draft ${name} ${this.#chatId}`;
  #readField = (name) => readStoredValue(this.#getKey(name));

  update(fields) {
    Object.assign(this, fields);
    for (const [name, value] of Object.entries(fields))
      storeValue(this.#getKey(name), value?.length ? value : null);
    this.onChange();
  }

  /** Call `send` with the content, and remove that from the draft once the server has it. */
  async submit(send) {
    const { text, files, model } = this;
    this.isSending = true;
    this.onChange();
    try {
      await send({ text: text.trim(), files: files.map(({ name, data }) => ({ name, data })), model });
      this.update({
        text: this.text.replace(text, ""),
        files: this.files.filter((file) => !files.includes(file)),
        model: this.model === model ? null : this.model,
      });
    } finally {
      this.isSending = false;
      this.onChange();
    }
  }
}
