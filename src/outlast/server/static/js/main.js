// The entry point: the application shell and routing.

import { sendRequest } from "./api.js";
import { renderChatPage } from "./chat/page.js";
import { synchronizeClock } from "./clock.js";
import { h, renderButton, renderEmptyState, setChildren } from "./dom.js";
import { installInputGuards } from "./input-guards.js";
import { renderMemoryPage } from "./memories.js";
import { renderOverviewPage } from "./overview.js";
import { renderReferencePage } from "./api-reference.js";
import { renderRunPage } from "./runs/page.js";
import { renderRunTablePage } from "./runs/table.js";
import { renderSchedulesPage } from "./schedules.js";
import { renderSidebar } from "./sidebar.js";
import { showSignIn } from "./sign-in.js";
import { connectSocket, isConnected } from "./socket.js";
import {
  consumeTokenFromUrl,
  getToken,
  redeemTicket,
  reportRejectedToken,
  requestTokenFromTabs,
  shareTokenWithTabs,
  tokenRejection,
} from "./token.js";
import { getRoutePath, preserveScrollPosition, restoreViewOptions } from "./view-state.js";

const TAB_TIMEOUT_MILLISECONDS = 300;

const main = h("main", { tabindex: -1 });
const offlineBanner = h(
  ".offline",
  { role: "status", hidden: true },
  h("i.spinner"),
  "Reconnecting. Your runs are safe in the journal.",
);
const shellController = new AbortController();
let pageController = new AbortController();

function renderRoute(config) {
  const [, name, encoded = ""] = getRoutePath().split("/");
  // Unlike decodeURIComponent, URLSearchParams accepts malformed percent-encoding.
  const id = new URLSearchParams(`id=${encoded}`).get("id");
  const renderPage =
    {
      runs: id ? renderRunPage : renderRunTablePage,
      schedules: renderSchedulesPage,
      memory: renderMemoryPage,
      overview: renderOverviewPage,
      api: renderReferencePage,
    }[name] ?? (id || config.agents.length ? renderChatPage : renderRunTablePage);
  pageController.abort();
  pageController = new AbortController();
  const { signal } = pageController;
  restoreViewOptions();
  document.body.classList.remove("drawer-open");
  setChildren(main, renderPage({ id, config, signal }));
  const scroller = renderPage !== renderChatPage && main.querySelector(".page > .scroller");
  if (scroller) preserveScrollPosition(scroller, signal);
  main.querySelector("[data-focus]")?.focus();
}

async function fetchConfig() {
  const response = await sendRequest("api/config").catch((error) => {
    // With `authenticate`, a browser with an invalid token may still pass as an application's user.
    if (error.status === 403) reportRejectedToken();
    throw error;
  });
  synchronizeClock(response);
  return response.json();
}

function handleConnectionChange(connected) {
  const isReconnecting = !offlineBanner.hidden;
  offlineBanner.hidden = connected;
  // A WebSocket failure has no status code, so detect a changed token with an HTTP request.
  if (isReconnecting) fetchConfig().catch(() => {});
}

async function startApp() {
  document.documentElement.dataset.theme = localStorage.getItem("outlast-theme") ?? "";
  consumeTokenFromUrl();
  await redeemTicket();
  addEventListener("hashchange", ({ oldURL }) => {
    if (consumeTokenFromUrl(new URL(oldURL).hash)) location.reload();
  });
  if (!getToken()) await requestTokenFromTabs(TAB_TIMEOUT_MILLISECONDS);
  if (!getToken()) return showSignIn(false);
  tokenRejection.then(() => {
    shellController.abort();
    pageController.abort();
    showSignIn(true);
  });
  const config = await fetchConfig();
  config.workflows = config.agents.filter((agent) => agent.is_workflow);
  config.agents = config.agents.filter((agent) => !agent.is_workflow);
  installInputGuards();
  connectSocket(handleConnectionChange);
  shareTokenWithTabs(isConnected);
  const skipButton = h("button.button.skip", { onclick: () => main.focus() }, "Skip to the page");
  const models = h(
    "datalist",
    { id: "models" },
    config.models.map((value) => h("option", { value })),
  );
  setChildren(document.body, skipButton, renderSidebar(config), main, offlineBanner, models);
  addEventListener("hashchange", () => renderRoute(config), { signal: shellController.signal });
  renderRoute(config);
}

startApp().catch((error) => {
  if (shellController.signal.aborted) return;
  setChildren(
    document.body,
    h(
      "main",
      renderEmptyState(
        "alert",
        "Outlast can't start",
        error.message,
        renderButton("Try again", () => location.reload()),
      ),
    ),
  );
});
