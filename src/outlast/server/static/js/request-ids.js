// Ids that make the commands `start`, `send` and `fork` idempotent. An id is retained, across
// reloads, until the server acknowledges its command, so a retry with the same content reuses it.

import { readStoredValue, storeValue } from "./drafts.js";
import { sendCommand } from "./socket.js";

const getStorageKey = (type, run) => `request ${type} ${run}`;

// Unlike `crypto.randomUUID`, this is available without HTTPS.
const generateId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(6)), (byte) =>
    byte.toString(16).padStart(2, "0"),
  ).join("");

/** Return the 32-bit FNV-1a hash of `text`. The content itself may exceed the storage quota. */
function computeHash(text) {
  let hash = 0x811c9dc5;
  for (let index = 0; index < text.length; index++)
    hash = Math.imul(hash ^ text.charCodeAt(index), 0x01000193);
  return hash;
}

/** Like `sendCommand`, with the id in each of the fields `idNames`. */
export async function sendIdempotentCommand(type, run, fields, idNames = ["id"]) {
  const key = getStorageKey(type, run);
  // A retry with another model is still the same message.
  const hash = computeHash(JSON.stringify({ ...fields, model: undefined }));
  const unacknowledged = readStoredValue(key);
  const id = unacknowledged?.hash === hash ? unacknowledged.id : generateId();
  storeValue(key, { hash, id });
  const idFields = Object.fromEntries(idNames.map((name) => [name, id]));
  const result = await sendCommand(type, run, { ...fields, ...idFields });
  if (readStoredValue(key)?.id === id) discardRequestId(type, run);
  return result;
}

/** Make the next command a new one, even if its content equals that of an unacknowledged one. */
export const discardRequestId = (type, run) => storeValue(getStorageKey(type, run), null);
