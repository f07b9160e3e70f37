// The code and the output of a program, which are the input and the output item of its run.

import { escapeInvisible } from "../arguments.js";
import { renderCode } from "../rendering.js";

export const getProgramCode = ({ text }) => JSON.parse(text);

export const renderProgramCode = (item) =>
  renderCode(escapeInvisible(getProgramCode(item)), "python");

export function formatProgramOutput({ text }) {
  const { printed, value, error } = JSON.parse(text);
  return [printed?.trimEnd(), value, error].filter(Boolean).join("\n") || "No output";
}
