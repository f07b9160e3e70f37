// The syntax of the metadata filter: `key=value` pairs, or a JSON object.

const PAIR = /\s*([^\s=]+)\s*=\s*("(?:[^"\\]|\\.)*"|[^\s"]+)(?:\s+|$)/gy;
const JSON_LITERAL = /^(".*"|-?(0|[1-9]\d*)(\.\d+)?|true|false|null)$/;
const SYNTAX_HINT =
  'Write the metadata as key=value, as in user=ana plan="pro trial", or as a JSON object.';

/**
 * Return the JSON objects that `text` may mean, as text, so that a number keeps all of its digits.
 * There are two if it has a value such as `7`, which may be a number or a string.
 */
export function parseMetadataFilter(text) {
  if (text.trim().startsWith("{")) return [text];
  const pairs = [...text.matchAll(PAIR)];
  if (pairs.map(([pair]) => pair).join("").trim() !== text.trim()) throw new SyntaxError(SYNTAX_HINT);
  const encodeObject = (isJson) => {
    const encodeMember = ([, key, value]) =>
      `${JSON.stringify(key)}:${isJson(value) ? value : JSON.stringify(value)}`;
    return `{${pairs.map(encodeMember).join(",")}}`;
  };
  const withLiterals = encodeObject((value) => JSON_LITERAL.test(value));
  const withStrings = encodeObject((value) => value.startsWith('"'));
  return [...new Set([withLiterals, withStrings])];
}

/** Return the filter that matches the runs whose metadata has `value` under `key`. */
export function formatMetadataFilter(key, value) {
  const json = JSON.stringify(value);
  if (!/^[^\s={]+$/.test(key) || !JSON_LITERAL.test(json)) return JSON.stringify({ [key]: value });
  const isBareWord = json === `"${value}"` && /^\S+$/.test(value) && !JSON_LITERAL.test(value);
  return `${key}=${isBareWord ? value : json}`;
}
