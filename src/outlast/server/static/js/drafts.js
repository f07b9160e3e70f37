// What the user has entered but not sent. It survives navigation and reloads, in its own tab.

// Values are also kept here, since one may exceed the storage quota.
const values = new Map();

const getStorageKey = (key) => `outlast ${location.pathname} ${key}`;

export const readStoredValue = (key) =>
  values.get(key) ?? JSON.parse(sessionStorage.getItem(getStorageKey(key)));

/** Store a JSON value. A falsy one removes `key`. */
export function storeValue(key, value) {
  values.delete(key);
  sessionStorage.removeItem(getStorageKey(key));
  if (!value) return;
  values.set(key, value);
  try {
    sessionStorage.setItem(getStorageKey(key), JSON.stringify(value));
  } catch (error) {
    if (error.name !== "QuotaExceededError") throw error;
  }
}

/** Restore the text of `input`, and store it as it is typed. Return `input`. */
export function preserveText(input, key) {
  input.value = readStoredValue(key) ?? input.value;
  input.addEventListener("input", () => storeValue(key, input.value));
  return input;
}
