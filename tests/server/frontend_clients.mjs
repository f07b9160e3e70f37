// Drives the real npm clients. Each line of stdin is a command, answered by one line of stdout.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const require = createRequire(process.argv[2] + "/");
const ai = require("ai");
const { HttpAgent } = require("@ag-ui/client");

let warnings = [];
console.warn = console.error = (...parts) => warnings.push(parts.join(" "));

/** Returns a `fetch` whose response fails, as on a network error, after `client.dropAfter`. */
function createFetch(client) {
  return async (...parameters) => {
    const response = await fetch(...parameters);
    const marker = client.dropAfter;
    client.dropAfter = null;
    if (!marker) return response;
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let text = "";
    async function pull(controller) {
      if (text.includes(marker)) {
        await reader.cancel();
        await waitUntil(() => JSON.stringify(client.getMessages()).includes(marker));
        return controller.error(new TypeError("network error"));
      }
      const { value, done } = await reader.read();
      if (done) return controller.close();
      text += value;
      controller.enqueue(new TextEncoder().encode(value));
    }
    return new Response(new ReadableStream({ pull }), response);
  };
}

async function waitUntil(condition) {
  while (!condition()) await new Promise((resolve) => setTimeout(resolve, 5));
}

class Chat extends ai.AbstractChat {}

class AiSdkClient {
  constructor({ url, headers, threadId }) {
    const state = {
      status: "ready",
      messages: [],
      snapshot: (value) => structuredClone(value),
      pushMessage: (message) => state.messages.push(structuredClone(message)),
      popMessage: () => state.messages.pop(),
      replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
    };
    const transport = new ai.DefaultChatTransport({ api: url, headers, fetch: createFetch(this) });
    this.chat = new Chat({ id: threadId, state, transport });
  }

  getMessages() {
    return this.chat.messages;
  }

  send({ text, files = [], replaces }) {
    const parts = files.map(({ name, mediaType, data }) => {
      return { type: "file", filename: name, mediaType, url: `data:${mediaType};base64,${data}` };
    });
    return this.chat.sendMessage({ text, files: parts, messageId: replaces });
  }

  async respond({ responses }) {
    const messages = () => ({ messages: this.chat.messages });
    for (const [index, part] of this.listWaits().entries()) {
      const { answer, ...decision } = responses[index];
      const { toolCallId, approval } = part;
      if (approval) await this.chat.addToolApprovalResponse({ id: approval.id, ...decision });
      else await this.chat.addToolOutput({ tool: "ask_user", toolCallId, output: answer });
    }
    const isComplete =
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(messages()) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(messages());
    if (!isComplete) throw new Error("sendAutomaticallyWhen would not send the decisions");
    await this.chat.sendMessage();
  }

  regenerate() {
    return this.chat.regenerate();
  }

  reconnect() {
    return this.chat.resumeStream();
  }

  listWaits() {
    return this.chat.lastMessage.parts.filter(
      (part) =>
        part.state === "approval-requested" ||
        (part.state === "input-available" && !part.providerExecuted),
    );
  }

  async describe() {
    const { messages, error } = this.chat;
    if (!error) await ai.validateUIMessages({ messages });
    const describePart = (role, part) => {
      if (part.type === "text") return [[role, part.text]];
      if (part.type === "reasoning") return [["reasoning", part.text]];
      if (!ai.isToolUIPart(part)) return [];
      const call = ["call", ai.getToolName(part), part.input];
      const output = part.state === "output-denied" ? "denied" : (part.output ?? part.errorText);
      return part.state.startsWith("output") ? [call, ["result", output]] : [call];
    };
    const items = messages.flatMap(({ role, parts }) =>
      parts.flatMap((part) => describePart(role, part)),
    );
    return { messages, items, waitCount: this.listWaits().length, error: error?.message };
  }
}

class AgUiClient {
  constructor({ url, headers, threadId }) {
    this.agent = new HttpAgent({ url, headers, threadId, fetch: createFetch(this) });
  }

  getMessages() {
    return this.agent.messages;
  }

  async run(parameters = {}) {
    this.error = undefined;
    const subscriber = { onRunErrorEvent: ({ event }) => void (this.error = event.message) };
    await this.agent.runAgent(parameters, subscriber).catch((error) => {
      this.error ??= error.message;
      warnings = [];
    });
  }

  send({ text, files = [], replaces }) {
    const parts = files.map(({ name, mediaType, data }) => ({
      type: mediaType.startsWith("image") ? "image" : "document",
      source: { type: "data", mimeType: mediaType, value: data },
      metadata: { filename: name },
    }));
    const content = parts.length ? [{ type: "text", text }, ...parts] : text;
    if (replaces) this.removeFrom(this.agent.messages.findIndex(({ id }) => id === replaces));
    this.agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    return this.run();
  }

  removeFrom(index) {
    this.agent.setMessages(this.agent.messages.slice(0, index));
  }

  respond({ responses }) {
    this.resume = this.agent.pendingInterrupts.map(({ id }, index) => {
      return { interruptId: id, status: "resolved", payload: responses[index] };
    });
    return this.run({ resume: this.resume });
  }

  regenerate() {
    this.removeFrom(this.agent.messages.findLastIndex(({ role }) => role === "user") + 1);
    return this.run({ forwardedProps: { regenerate: true } });
  }

  reconnect() {
    return this.run({ resume: this.agent.pendingInterrupts.length ? this.resume : undefined });
  }

  describe() {
    const { messages, pendingInterrupts } = this.agent;
    const describeCall = ({ id, function: { name, arguments: text } }) => {
      const results = messages.filter(({ toolCallId }) => toolCallId === id);
      const getOutput = ({ content, metadata }) =>
        metadata?.outcome === "denied" ? "denied" : (content[0]?.text ?? content);
      return [["call", name, JSON.parse(text)], ...results.map((r) => ["result", getOutput(r)])];
    };
    const items = messages.flatMap(({ role, content, toolCalls = [] }) => [
      ...(content && role !== "tool" ? [[role, content[0].text ?? content]] : []),
      ...toolCalls.flatMap(describeCall),
    ]);
    return { messages, items, waitCount: pendingInterrupts.length, error: this.error };
  }
}

const clients = new Map();
for await (const line of createInterface({ input: process.stdin })) {
  const { key, protocol, action, dropAfter, ...parameters } = JSON.parse(line);
  const Client = protocol === "ai-sdk" ? AiSdkClient : AgUiClient;
  const client = clients.getOrInsertComputed(key, () => new Client(parameters));
  client.dropAfter = dropAfter;
  warnings = [];
  try {
    await client[action](parameters);
    console.log(JSON.stringify({ ...(await client.describe()), warnings }));
  } catch (error) {
    console.log(JSON.stringify({ warnings: [error.stack] }));
  }
}
