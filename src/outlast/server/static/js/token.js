// The token is stored per tab. A cookie would be sent to every port on localhost, and localStorage
// is readable by the next program that uses this port.

const STORAGE_KEY = `outlast-token ${location.pathname}`;
const tabChannel = new BroadcastChannel(STORAGE_KEY);
let rejectedToken = null;

const { promise: tokenRejection, resolve: resolveTokenRejection } = Promise.withResolvers();
/** Resolves when the server has rejected the token. */
export { tokenRejection };

export const getToken = () =>
  sessionStorage.getItem(STORAGE_KEY) ?? localStorage.getItem(STORAGE_KEY);

export function storeToken(value, isPersistent = false) {
  sessionStorage.setItem(STORAGE_KEY, value);
  if (isPersistent) localStorage.setItem(STORAGE_KEY, value);
}

/** Delete the token, but not a newer one that another tab has stored. */
export function reportRejectedToken() {
  rejectedToken ??= getToken();
  for (const storage of [sessionStorage, localStorage])
    if (storage.getItem(STORAGE_KEY) === rejectedToken) storage.removeItem(STORAGE_KEY);
  resolveTokenRejection();
}

/**
 * Store the URL's token and remove it from the history. Return true if there was one.
 * A token in the hash is replaced by `returnHash`.
 */
export function consumeTokenFromUrl(returnHash = "") {
  const tokenInHash = location.hash.match(/^#token=(.*)/)?.[1];
  const token = tokenInHash
    ? decodeURIComponent(tokenInHash)
    : new URLSearchParams(location.search).get("token");
  if (!token) return false;
  storeToken(token);
  history.replaceState(null, "", location.pathname + (tokenInHash ? returnHash : location.hash));
  return true;
}

/** Exchange the single-use ticket in the link that `outlast` opens for the token. */
export async function redeemTicket() {
  const ticket = location.hash.match(/^#ticket=(\w+)/)?.[1];
  if (!ticket) return;
  history.replaceState(null, "", location.pathname);
  const headers = { Authorization: `Bearer ${ticket}` };
  const response = await fetch("api/token", { method: "POST", headers });
  if (response.ok) storeToken(await response.json());
}

/** Ask the other tabs for their token. Resolve to true if one has sent it in time. */
export const requestTokenFromTabs = (timeoutMilliseconds) =>
  new Promise((resolve) => {
    tabChannel.onmessage = ({ data }) => {
      if (!data.token || data.token === rejectedToken) return;
      storeToken(data.token);
      resolve(true);
    };
    tabChannel.postMessage({ wanted: true });
    setTimeout(resolve, timeoutMilliseconds, false);
  });

/** Answer token requests only while connected, which proves that this server owns the port. */
export function shareTokenWithTabs(isConnected) {
  tabChannel.onmessage = ({ data }) =>
    data.wanted && isConnected() && tabChannel.postMessage({ token: getToken() });
}
