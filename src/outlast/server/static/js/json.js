// JSON parsing that preserves what `JSON.parse` loses: the order of keys that are integers, the
// digits of unsafe integers, which may be identifiers, and the notation of a call's numbers.

const INTEGER_KEY_START = /(?<=[{,]\s*")(?=\d+"\s*:)/g;
const KEY_PREFIX = "\0"; // no key starts with it, since the journal stores no NUL character
// Text without a match is parsed natively, which is faster. The server's metrics are often `0.0`.
const LOSSY_SYNTAX =
  /"\d+"\s*:|[:,[]\s*-?(?:\d{16}|[\d.]+e\d|(?<!"(?:cost|failure_rate|\w+_seconds)":)\d+\.0\b)/;

const isUnsafeInteger = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);

/** Parse a response. Its unsafe integers, and the numbers in any `arguments`, stay as written. */
export const parseJson = (text) =>
  LOSSY_SYNTAX.test(text) ? convertNumbers(parseJsonExactly(text)) : JSON.parse(text);

/** Parse JSON that must be serialized again exactly as it is written. Numbers are raw JSON. */
export const parseJsonExactly = (text) =>
  JSON.parse(text.replace(INTEGER_KEY_START, "\\u0000"), (key, value, context) =>
    typeof value === "number" && context ? JSON.rawJSON(context.source) : restoreKeys(value),
  );

/** Remove `KEY_PREFIX` from an object's keys. Only a proxy can list integer keys out of order. */
function restoreKeys(value) {
  const hasPrefix = (key) => key.startsWith(KEY_PREFIX);
  if (!value || typeof value !== "object" || !Object.keys(value).some(hasPrefix)) return value;
  const entries = Object.entries(value).map(([key, item]) => [key.replace(KEY_PREFIX, ""), item]);
  const keys = entries.map(([key]) => key);
  return new Proxy(Object.fromEntries(entries), { ownKeys: () => keys });
}

/** Replace each raw number with its value, unless that would change what is displayed. */
function convertNumbers(value, isArgument = false) {
  if (JSON.isRawJSON?.(value)) {
    const number = Number(value.rawJSON);
    const isLossy = isArgument ? String(number) !== value.rawJSON : isUnsafeInteger(number);
    return isLossy ? value : number;
  }
  if (value && typeof value === "object")
    for (const [key, item] of Object.entries(value))
      value[key] = convertNumbers(item, isArgument || key === "arguments");
  return value;
}
