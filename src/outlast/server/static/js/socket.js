// The shared WebSocket. After a reconnect, each subscription resumes from its last event.

import { createApiError, UNREACHABLE_MESSAGE } from "./api.js";
import { formatErrorMessage, viewModels } from "./error-messages.js";
import { parseJson } from "./json.js";
import { RunViewModel } from "./run-view-model.js";
import { getToken } from "./token.js";

const runListeners = new Map();
const listWatchers = new Set();
const pendingCommands = new Map();
let socket;
let lastRef = 0;

export const isConnected = () => socket?.readyState === WebSocket.OPEN;
const sendMessage = (message) => isConnected() && socket.send(JSON.stringify(message));

/** Connect, and reconnect for as long as there is a token. */
export function connectSocket(onChange, failureCount = 0) {
  if (!getToken()) return;
  const encodedToken = btoa(getToken())
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");
  socket = new WebSocket(new URL("ws", location.href).href.replace(/^http/, "ws"), [
    "outlast",
    `token.${encodedToken}`,
  ]);
  socket.onopen = () => {
    failureCount = 0;
    onChange(true);
    viewModels.forEach(subscribe);
    if (listWatchers.size) sendMessage({ type: "watch_runs" });
  };
  socket.onmessage = ({ data }) => handleMessage(parseJson(data));
  socket.onclose = () => {
    onChange(false);
    for (const ref of pendingCommands.keys())
      handleMessage({ type: "error", ref, error: { message: UNREACHABLE_MESSAGE } });
    setTimeout(
      () => connectSocket(onChange, failureCount + 1),
      Math.min(250 * 1.5 ** failureCount, 2000),
    );
  };
}

function subscribe(viewModel) {
  viewModel.dropLatestLiveEvents(); // the server resends them
  sendMessage({ type: "watch", run: viewModel.id, after: viewModel.seq, metrics: true });
}

function handleMessage(message) {
  if (message.type === "runs") {
    // A run that did not exist may have been started since, so retry its subscription.
    for (const viewModel of viewModels.values())
      if (viewModel.error && !viewModel.seq) subscribe(viewModel);
    return listWatchers.forEach((listener) => listener());
  }
  if (pendingCommands.has(message.ref)) {
    const { resolve, reject } = pendingCommands.get(message.ref);
    pendingCommands.delete(message.ref);
    return message.error ? createApiError(message.error).then(reject) : resolve(message.result);
  }
  if (message.at_rest) notifyListChanged();
  if (message.error) message.error.message = formatErrorMessage(message.error);
  const viewModel = viewModels.get(message.run);
  viewModel?.applyMessage(message);
  runListeners.get(message.run)?.forEach((listener) => listener(viewModel));
}

/** Call `listener` with the run's view model on every change, until `signal` aborts. */
export function watchRun(id, listener, signal) {
  if (!viewModels.has(id)) {
    viewModels.set(id, new RunViewModel(id));
    runListeners.set(id, new Set());
    subscribe(viewModels.get(id));
  }
  const viewModel = viewModels.get(id);
  const listeners = runListeners.get(id);
  listeners.add(listener);
  queueMicrotask(() => signal.aborted || listener(viewModel));
  signal.addEventListener("abort", () => {
    listeners.delete(listener);
    // Defer unsubscribing, since the next page may watch the same run.
    setTimeout(() => {
      if (listeners.size || viewModels.get(id) !== viewModel) return;
      viewModels.delete(id);
      runListeners.delete(id);
      sendMessage({ type: "unwatch", run: id });
    });
  });
  return viewModel;
}

export function watchRunList(listener, signal) {
  if (!listWatchers.size) sendMessage({ type: "watch_runs" });
  listWatchers.add(listener);
  signal?.addEventListener("abort", () => listWatchers.delete(listener));
}

export const notifyListChanged = () => handleMessage({ type: "runs" });

/** Send a command, and resolve to the run's resulting description. */
export async function sendCommand(type, run, fields = {}) {
  if (socket.readyState === WebSocket.CONNECTING)
    await new Promise((resolve) =>
      ["open", "close"].forEach((name) => socket.addEventListener(name, resolve)),
    );
  if (!isConnected()) throw new Error(UNREACHABLE_MESSAGE);
  const ref = ++lastRef;
  sendMessage({ type, run, ref, ...fields });
  const result = await new Promise((resolve, reject) =>
    pendingCommands.set(ref, { resolve, reject }),
  );
  notifyListChanged();
  return result;
}
