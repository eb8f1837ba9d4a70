// The session state: the open case, the reviewer, and the entries that they have seen.
// Tasks run one at a time, in the order in which they were queued.

import { requestJson, RequestError, STATUS } from "./api.js";
import { renderCase, renderColleagues } from "./case.js";
import { showPrompt } from "./dialogs.js";
import { appendToMessage, byId, setText, showMessage } from "./dom.js";
import { patientInput, sentenceInput } from "./inputs.js";
import { focusFinding } from "./findings.js";
import { fetchImage, renderImage } from "./image.js";
import { getViewers, loadQueue, markCurrent } from "./queue.js";
import { formatOutcome } from "./format.js";

// After a case opens or a change is rejected, input is ignored until it pauses for this long.
const INPUT_GUARD_MS = 800;
// A colleague's entry that appears in the open case counts as seen after this long.
const READING_TIME_MS = 2000;

export const session = {
  setup: null,
  reviewer: "",
  view: null,
  /** Why the open case has no image, and so accepts no findings or assessment. */
  imageError: null,
  /** This tab's requests to change a case, oldest first, as `{ caseId, entryId }`. */
  changes: [],
};

let tasks = Promise.resolve();
let failureCount = 0;
let guardTimer = null;
let isReloading = false;
/** The time of the key press or click that the running task handles. */
let inputTime = 0;
/** For each entry of the open case, by id, the time from which it counts as seen. */
const seenTimes = new Map();
/** Other reviewers' entries that arrived after the case was opened. */
let arrivedEntries = [];
/** The latest change that got no reply, and so may or may not have been stored. */
let unconfirmedChange = null;

/** A failure drops the tasks that wait behind it, whose messages would hide it. */
export function run(task) {
  const [failureCountAtStart, time] = [failureCount, performance.now()];
  return runInBackground(async () => {
    if (failureCount !== failureCountAtStart) return;
    inputTime = time;
    try {
      await task();
    } catch (error) {
      failureCount += 1;
      showMessage(error.message, "error");
    }
  });
}

/** Queues a task that no input triggered. If it fails, the next poll retries it. */
export function runInBackground(task) {
  return (tasks = tasks
    .then(task)
    .catch((error) => error instanceof RequestError || reportError(error)));
}

/** Keys pressed ahead, or twice, must not reach a case that the reviewer has not yet seen. */
export function runOnCase(task) {
  const [caseId, wasGuarded] = [session.view?.id, guardTimer !== null];
  if (wasGuarded) startInputGuard();
  run(() => {
    if (!wasGuarded && caseId === session.view.id) return task(session.view);
    appendToMessage(`Input ignored: look at ${session.view.path} first.`);
  });
}

function startInputGuard() {
  const setGuarded = (isGuarded) => {
    for (const button of byId("review-panel").querySelectorAll("button:not(#suggested-finding)")) {
      button.ariaDisabled = isGuarded || null;
    }
  };
  clearTimeout(guardTimer);
  setGuarded(true);
  guardTimer = setTimeout(() => {
    guardTimer = null;
    setGuarded(false);
  }, INPUT_GUARD_MS);
}

export async function fetchCase(caseId) {
  const view = await requestJson(`cases/${caseId}`);
  if (view.model_hash === session.setup.model_hash) return view;
  if (!isReloading) location.reload(); // only once: it can be cancelled to keep unsaved input
  isReloading = true;
  throw new RequestError(
    STATUS.CONFLICT,
    "Another model has scored these images. Reload the page.",
  );
}

/** Discards unsaved input, so callers go through `leaveCase`. */
export async function openCase(caseId) {
  byId("case").ariaBusy = true;
  try {
    const view = await fetchCase(caseId);
    const image = await fetchImage(view);
    if (session.view) startInputGuard();
    seenTimes.clear();
    markAllSeen(view);
    arrivedEntries = [];
    sentenceInput.reset("");
    patientInput.reset("");
    setView(view);
    setImage(image);
    markCurrent(caseId);
    focusFinding(view.worth_checking ?? session.setup.groups[0].name);
    history.replaceState(null, "", `#case=${caseId}`);
    setText(
      "announcement",
      `${view.path}. ${view.reason} The model suggests ${view.label ?? "nothing"}.`,
    );
  } finally {
    byId("case").ariaBusy = false;
  }
}

/** Shows other reviewers' changes to the open case, and an image that is available again. */
export async function refreshCase() {
  try {
    const view = await fetchCase(session.view.id);
    if (JSON.stringify(view) !== JSON.stringify(session.view)) setView(view);
    else renderColleagues(getViewers(), arrivedEntries, session.reviewer);
    const { status } = session.imageError ?? {};
    if (status !== undefined && status !== STATUS.CONFLICT) setImage(await fetchImage(view));
  } catch (error) {
    if (error.status !== STATUS.GONE) throw error;
    setImage({ error });
  }
}

function setImage(image) {
  session.imageError = image.error ?? null;
  renderImage(image);
}

function markAllSeen(view) {
  for (const { id } of view.history) seenTimes.set(id, -Infinity);
}

export function setView(view) {
  if (view.label !== session.view?.label) {
    setText("announcement", `The model now suggests ${view.label ?? "nothing"}.`);
  }
  for (const entry of view.history.filter(({ id }) => !seenTimes.has(id))) {
    seenTimes.set(entry.id, performance.now() + READING_TIME_MS);
    arrivedEntries.push(entry);
  }
  session.view = view;
  renderCase(view, session.reviewer);
  renderColleagues(getViewers(), arrivedEntries, session.reviewer);
  if (!patientInput.isPending) patientInput.reset(view.patient ?? "");
}

/** Resolves to whether there was a case to move to. A null `caseId` starts from the top. */
export async function moveToCase(direction, caseId = session.view?.id) {
  const { found } = await loadQueue({ move: direction, case_id: caseId });
  if (found !== null) await openCase(found);
  return found !== null;
}

export function postToCase(endpoint, body, options = {}) {
  const { time = inputTime, entryId = createEntryId(), isSlow } = options;
  const sender = {
    who: session.reviewer,
    model_hash: session.setup.model_hash,
    entry_id: entryId,
    seen_entry_ids: [...seenTimes].filter(([, seenTime]) => seenTime <= time).map(([id]) => id),
  };
  return requestJson(`cases/${session.view.id}/${endpoint}`, { ...sender, ...body }, { isSlow });
}

const createEntryId = () => crypto.randomUUID().replaceAll("-", "").slice(-16);

/**
 * Changes the open case. Resolves to the reply, and the entry if the request added one.
 * `options.time` is when the reviewer began the change, if that was before the running task.
 */
export async function sendChange(endpoint, body, options = {}) {
  const change = { caseId: session.view.id, entryId: createEntryId() };
  seenTimes.set(change.entryId, -Infinity);
  if (endpoint !== "undo") session.changes.push(change);
  try {
    const reply = await postWithConfirmation(endpoint, body, {
      ...options,
      entryId: change.entryId,
    });
    const view = reply.case ?? reply;
    unconfirmedChange = null;
    setView(view);
    return { reply, entry: view.history.find(({ id }) => id === change.entryId) };
  } catch (error) {
    if (error.status === STATUS.NO_REPLY) {
      unconfirmedChange = change;
      throw new RequestError(error.status, `${error.message} Your last change may not be saved.`);
    }
    if (error.status === STATUS.CONFLICT) {
      await refreshCase();
      markAllSeen(session.view);
      startInputGuard();
    }
    throw new RequestError(error.status, `Not saved. ${error.message}`);
  }
}

async function postWithConfirmation(endpoint, body, options) {
  try {
    return await postToCase(endpoint, body, options);
  } catch (error) {
    if (error.status !== STATUS.CONFIRMATION_REQUIRED) throw error;
    const prompt = { title: "Replace a colleague’s entry?", text: error.message };
    if (!(await showPrompt({ ...prompt, confirmLabel: "Replace", isDestructive: true })))
      throw error;
    return postToCase(endpoint, { ...body, replace: true }, options);
  }
}

/** Reports the outcome of a change that got no reply. Resolves to whether there was one. */
export async function resolveUnconfirmedChange() {
  if (!unconfirmedChange) return false;
  const { caseId, entryId } = unconfirmedChange;
  const view = await fetchCase(caseId).catch((error) => {
    if (error.status !== STATUS.GONE) throw error;
  });
  unconfirmedChange = null;
  if (!view) return false;
  if (caseId === session.view.id) setView(view);
  const entry = view.history.find(({ id }) => id === entryId);
  if (entry) showMessage(formatOutcome(entry, view), "saved");
  else showMessage(`Your last change to ${view.path} was not saved. Repeat it.`, "error");
  return true;
}
