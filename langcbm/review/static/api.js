// The HTTP client of the review API, and the handling of its bearer token.

import { byId, setText } from "./dom.js";

const TIMEOUT_MS = 30_000;

export const NO_REPLY_MESSAGE = "The review program did not answer.";
export const STATUS = {
  NO_REPLY: 0,
  UNAUTHORIZED: 401,
  CONFLICT: 409,
  GONE: 410,
  CONFIRMATION_REQUIRED: 428,
};

export class RequestError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const tokenDialog = byId("token");

/** Resolves to the body as a blob. `isSlow` disables the timeout, for work of unknown duration. */
export async function request(path, body, { isSlow = false, keepalive = false } = {}) {
  for (;;) {
    const token = localStorage.getItem("token");
    const { status, blob } = await fetchWithToken(path, token, {
      ...(body && { method: "POST", body: JSON.stringify(body) }),
      signal: isSlow ? null : AbortSignal.timeout(TIMEOUT_MS),
      keepalive,
    });
    if (status < 400) return blob;
    if (status !== STATUS.UNAUTHORIZED) {
      throw new RequestError(status, JSON.parse(await blob.text()).detail);
    }
    if (token === localStorage.getItem("token")) await promptForToken(token !== null);
  }
}

export const requestJson = async (...parameters) =>
  JSON.parse(await (await request(...parameters)).text());

export async function download(path, name) {
  const href = URL.createObjectURL(await request(path, null, { isSlow: true }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Shows the outage banner from a request without a reply until the next request with one. */
async function fetchWithToken(path, token, options) {
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  try {
    const reply = await fetch(`/api/${path}`, { headers, ...options });
    const blob = await reply.blob();
    byId("outage").hidden = true;
    return { status: reply.status, blob };
  } catch {
    byId("outage").hidden = false;
    throw new RequestError(STATUS.NO_REPLY, NO_REPLY_MESSAGE);
  }
}

/** Stores the token only if the server accepts it, so that a stale link affects no other tab. */
export async function submitToken(token) {
  const isAccepted =
    /^[!-~]+$/.test(token) && (await fetchWithToken("setup", token)).status !== STATUS.UNAUTHORIZED;
  setText("token-error", isAccepted ? "" : "That token is wrong.");
  if (!isAccepted) return;
  localStorage.setItem("token", token);
  tokenDialog.close();
}

/** Resolves once the dialog closes. The requests that wait for it are then retried. */
function promptForToken(wasRejected) {
  if (!tokenDialog.open) {
    if (wasRejected && !byId("token-error").textContent) {
      setText(
        "token-error",
        "This browser’s token is no longer valid. Each start makes a new one.",
      );
    }
    byId("token-input").value = "";
    tokenDialog.showModal();
  }
  return new Promise((resolve) => tokenDialog.addEventListener("close", resolve, { once: true }));
}

tokenDialog.onsubmit = (event) => {
  event.preventDefault();
  const input = byId("token-input");
  const token = input.value.trim().replace(/^http.*#token=/, "");
  input.select();
  submitToken(token).catch((error) => setText("token-error", error.message));
};
// Another tab has opened the new URL.
addEventListener("storage", ({ key }) => key === "token" && tokenDialog.close());
