// Open app and Stop, shown while a command of the chat listens on a port.

import { buildRunPath, fetchJson } from "../api.js";
import { withErrorToast } from "../dialogs.js";
import { h, renderExternalLink, renderIconButton, renderIfChanged } from "../dom.js";
import { isActive } from "../format.js";
import { renderIcon } from "../icons.js";
import { createPoller } from "../polling.js";

const POLL_INTERVAL_MS = 1000;

const buildAppUrl = (port) => `http://localhost:${port}`;

export class AppControls {
  element = h(".app-controls");
  #isPolling = false;
  #poll;

  constructor(viewModel, signal) {
    this.viewModel = viewModel;
    this.#poll = createPoller(() => this.#loadPorts(), {
      intervalMs: POLL_INTERVAL_MS,
      shouldRepeat: () => this.#isPolling && !viewModel.error,
      signal,
    });
  }

  update() {
    const { notes, info, status } = this.viewModel;
    const wasPolling = this.#isPolling;
    this.#isPolling = Boolean(notes.workspace && (info.holds_processes || isActive(status)));
    if (!this.#isPolling) this.#render([]);
    else if (!wasPolling) this.#poll();
  }

  async #loadPorts() {
    // A server that has exited has ended its commands too.
    const app = await fetchJson(buildRunPath(this.viewModel.id, "app")).catch(() => null);
    this.#render(app && this.#isPolling ? app.ports : []);
  }

  #stopApp = withErrorToast(async () => {
    await fetchJson(buildRunPath(this.viewModel.id, "stop_app"), { method: "POST" });
    await this.#poll();
  });

  /** Return the port of the server that was started last, or else the lowest one. */
  #selectMainPort(ports) {
    const reportedPorts = [...this.viewModel.calls.values()].map(
      (call) => call.result?.details?.ports?.[0],
    );
    return reportedPorts.findLast((port) => ports.includes(port)) ?? ports[0];
  }

  #render(ports) {
    const mainPort = ports.length ? this.#selectMainPort(ports) : null;
    renderIfChanged(
      this.element,
      [ports, mainPort],
      () =>
        mainPort && [
          renderExternalLink(
            ".button.primary",
            buildAppUrl(mainPort),
            renderIcon("external"),
            h("span", "Open app"),
          ),
          ports.length > 1 && renderPortMenu(ports),
          renderIconButton("stop", "Stop the app", this.#stopApp),
        ],
    );
  }
}

function renderPortMenu(ports) {
  const links = ports.map((port) =>
    renderExternalLink(".entry", buildAppUrl(port), renderIcon("external"), `localhost:${port}`),
  );
  const menu = h(".port-menu", { popover: true }, links);
  const button = h("button.icon-button", { "aria-label": "Show all ports" }, renderIcon("down"));
  button.popoverTargetElement = menu;
  return [button, menu];
}
