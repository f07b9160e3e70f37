// The HTTP client. URLs are relative, so that the app can be mounted under any path.

import { h } from "./dom.js";
import { formatErrorMessage, listUnknownRunIds } from "./error-messages.js";
import { parseJson } from "./json.js";
import { getToken, reportRejectedToken } from "./token.js";

export const UNREACHABLE_MESSAGE = "The server can't be reached. Check that it is running.";

/** Convert the server's description of an error, and look up the names of the runs in it. */
export async function createApiError(detail) {
  const runIds = detail.status === 404 ? [] : listUnknownRunIds(detail);
  const runs = await Promise.all(runIds.map((id) => fetchRunIfAvailable(id)));
  const message = formatErrorMessage(detail, runs.filter(Boolean));
  return Object.assign(new Error(), detail, { message });
}

// This bypasses sendRequest, whose error could mention the same run again.
const fetchRunIfAvailable = (id) =>
  fetch(buildRunPath(id), { headers: buildHeaders() })
    .then((response) => response.ok && response.json())
    .catch(() => null);

const buildHeaders = () => ({
  Authorization: `Bearer ${getToken()}`,
  "Content-Type": "application/json",
});

export async function sendRequest(path, { method, body, signal } = {}) {
  const response = await fetch(path, {
    method: method ?? (body ? "POST" : "GET"),
    headers: buildHeaders(),
    body: body && JSON.stringify(body),
    signal,
  }).catch(() => Promise.reject(new Error(UNREACHABLE_MESSAGE)));
  if (response.ok) return response;
  if (response.status === 401) reportRejectedToken();
  const errorBody = await response.json().catch(() => ({}));
  throw await createApiError(
    errorBody.error ?? {
      status: response.status,
      message: `The server answered ${response.status}.`,
    },
  );
}

export const fetchJson = async (path, options) =>
  parseJson(await (await sendRequest(path, options)).text());

export function buildRunPath(id, part, query) {
  let path = `api/runs/${encodeURIComponent(id)}`;
  if (part) path += `/${part}`;
  return query ? `${path}?${new URLSearchParams(query)}` : path;
}

export async function downloadFile(path, name) {
  const href = URL.createObjectURL(await (await sendRequest(path)).blob());
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10000);
}

export const encodeBase64 = (blob) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.indexOf(",") + 1));
    reader.onerror = () => reject(new Error(`${blob.name ?? "The file"} can't be read.`));
    reader.readAsDataURL(blob);
  });

export async function* streamServerEvents(path, options) {
  const reader = (await sendRequest(path, options)).body
    .pipeThrough(new TextDecoderStream())
    .getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}
