// Loads the embedded model and the agent's prompt while the user types, and shows the progress.

import { streamServerEvents } from "../api.js";
import { h, renderProgress, setChildren } from "../dom.js";

export class WarmUp {
  element = h(".about-model", { hidden: true });
  #controller = null;

  constructor(composer, signal) {
    this.composer = composer;
    signal.addEventListener("abort", () => this.#controller?.abort());
  }

  /** Warm up the composer's selection. The server continues if the page is left. */
  async start() {
    this.#controller?.abort();
    const { signal } = (this.#controller = new AbortController());
    const { agent, model, config } = this.composer;
    this.element.hidden = true;
    if ((model ?? agent.model ?? config.default.spec).split("/")[0] !== "local") return;
    const body = { agent: agent.name, model };
    try {
      for await (const event of streamServerEvents("api/warm-up", { body, signal })) {
        if (!event.total) continue;
        setChildren(this.element, renderProgress(event));
        this.element.hidden = false;
      }
    } catch {
      // The first message reports the error.
    }
    if (!signal.aborted) this.element.hidden = true;
  }
}
