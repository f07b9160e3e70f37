// The wording of the server's errors. Their `parts` mark ids, which are replaced by names.

import { summarizeArguments } from "./calls.js";
import { getRunTitle, truncateToLine } from "./format.js";

const MAX_NAME_LENGTH = 60;

/** The view models of the watched runs, by id. */
export const viewModels = new Map();

/** Return the ids of the runs that `error` mentions and that are not watched. */
export const listUnknownRunIds = ({ parts = [] }) =>
  parts.map((part) => part.run_id).filter((id) => id && !viewModels.get(id)?.info);

/** Return the message of `error`. `runs` are those of `listUnknownRunIds` that exist. */
export const formatErrorMessage = ({ message, parts }, runs = []) =>
  parts?.map((part) => findName(part, runs) ?? part.text).join("") ?? message;

function findName({ run_id: runId, call_id: callId }, runs) {
  const run = viewModels.get(runId)?.info ?? runs.find(({ id }) => id === runId);
  if (run) return `“${truncateToLine(getRunTitle(run), MAX_NAME_LENGTH)}”`;
  const call = viewModels
    .values()
    .find(({ calls }) => calls.has(callId))
    ?.calls.get(callId);
  return call && `${call.name}(${truncateToLine(summarizeArguments(call), MAX_NAME_LENGTH)})`;
}
