// The entry point: initializes the page, binds the controls to actions, and polls the server.

import * as actions from "./actions.js";
import { download, requestJson, NO_REPLY_MESSAGE, STATUS, submitToken } from "./api.js";
import { showPrompt, showShortcuts } from "./dialogs.js";
import { byId, setText, showMessage } from "./dom.js";
import { hasUnsavedSentence, patientInput } from "./inputs.js";
import { getFindingsKeyAction, focusFinding, initFindings } from "./findings.js";
import { initShortcuts } from "./shortcuts.js";
import { getImageKeyAction, initImageViewer } from "./image.js";
import { getLeasedCount, loadQueue, setViewerName, initQueue } from "./queue.js";
import {
  moveToCase,
  openCase,
  refreshCase,
  resolveUnconfirmedChange,
  run,
  runInBackground,
  runOnCase,
  session,
  setView,
} from "./session.js";
import { initFormatting } from "./format.js";

const POLL_INTERVAL_MS = 3000;

let isPollQueued = false;

/** Removes the token from the URL, and resolves to the id of the case that it names. */
async function parseLocationHash() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const [token, caseId] = [parameters.get("token"), parameters.get("case")];
  if (token !== null) {
    const shownId = session.view?.id ?? caseId;
    history.replaceState(null, "", shownId ? `#case=${shownId}` : location.pathname);
    await submitToken(token);
  }
  return /^[0-9a-f]+$/.test(caseId) ? caseId : null;
}

/** The URL of a restarted server differs only in its fragment, so unsaved input is kept. */
async function handleHashChange() {
  const caseId = await parseLocationHash();
  if (caseId && session.view) run(() => actions.navigate(() => openChosenCase(caseId)));
}

async function promptForName() {
  const text = "Your name is saved with each change that you make. This browser remembers it.";
  do {
    const input = { type: "text", value: session.reviewer };
    const options = { title: "Who is reviewing?", text, confirmLabel: "Start", input };
    const name = await showPrompt({ ...options, canCancel: Boolean(session.reviewer) });
    setReviewer(name ?? session.reviewer);
  } while (!session.reviewer);
}

function setReviewer(name) {
  session.reviewer = name;
  localStorage.setItem("who", name);
  setText("reviewer", name);
  setViewerName(name);
  if (session.view) setView(session.view);
}

async function moveByOne(direction) {
  if (await moveToCase(direction)) return showMessage("");
  const condition = getLeasedCount() ? " that no colleague has open" : "";
  showMessage(
    `This is the ${direction === "next" ? "last" : "first"} case in the list${condition}.`,
  );
}

async function openChosenCase(caseId) {
  await loadQueue({ move: "stay", case_id: caseId });
  await openCase(caseId);
  showMessage("");
}

/** Keeps the open case if it is on `page`, and prefers one that no colleague has open. */
async function openFirstListed(page) {
  const { items } = await loadQueue({ page });
  const isListed = items.some(({ id }) => id === session.view?.id);
  const first = items.find(({ viewers }) => !viewers.length) ?? items[0];
  if (first && !isListed) await actions.navigate(() => openChosenCase(first.id));
  showMessage(first ? "" : "No case fits these filters.");
}

async function openFirstCase(caseId) {
  try {
    if (caseId) return await openChosenCase(caseId);
  } catch (error) {
    if (error.status !== STATUS.GONE) throw error;
  }
  if (!(await moveToCase("next-open"))) await openFirstListed(0);
}

/** Renews the lease, shows other reviewers' changes, and recovers from an outage. */
function poll() {
  if (byId("token").open) return;
  // An open dialog blocks the task queue, but the lease must still be renewed.
  if (document.querySelector("dialog[open]")) return loadQueue().catch(() => {});
  if (isPollQueued) return;
  isPollQueued = true;
  runInBackground(async () => {
    await loadQueue();
    if (document.hidden || !session.view) return; // a hidden tab must not mark entries as seen
    await refreshCase();
    await recoverFromOutage();
  }).then(() => (isPollQueued = false));
}

async function recoverFromOutage() {
  if (await resolveUnconfirmedChange()) {
    if (document.activeElement !== patientInput.input) run(actions.savePatient);
  } else if (byId("message").textContent.endsWith(NO_REPLY_MESSAGE)) showMessage("");
}

async function downloadExport() {
  showMessage("Preparing the corrected results…");
  await download("export", "corrected.csv");
  showMessage("corrected.csv is in your downloads.", "saved");
}

/** Captures the label now, so that only the suggestion that was displayed can be accepted. */
function acceptSuggestion() {
  const { label } = session.view;
  runOnCase(() => actions.finishCase({ diagnosis: label }, true));
}

function bindControls(setup) {
  const clickHandlers = {
    reviewer: () => run(promptForName),
    export: () => run(downloadExport),
    help: showShortcuts,
    next: () => run(() => actions.navigate(() => moveByOne("next"))),
    previous: () => run(() => actions.navigate(() => moveByOne("previous"))),
    "suggested-finding": () => focusFinding(session.view.worth_checking),
    "confirm-all": () => runOnCase(actions.confirmAll),
    reread: () => runOnCase(actions.rereadImage),
    "override-ood": () => runOnCase(actions.overrideOod),
    accept: acceptSuggestion,
    "other-diagnosis": () => runOnCase(actions.finishWithOtherDiagnosis),
    unassessable: () => runOnCase(() => actions.finishCase({ unassessable: true })),
    undo: () => run(actions.undo),
  };
  for (const [id, onclick] of Object.entries(clickHandlers)) byId(id).onclick = onclick;
  byId("reread").hidden = !setup.can_reread || setup.groups.length < 2;

  const [sentence, patient] = [byId("sentence"), byId("patient")];
  sentence.placeholder = `Or type: ${setup.groups[0].choices[0].sentence}`;
  byId("sentence-form").onsubmit = (event) => {
    event.preventDefault();
    run(actions.saveSentence);
  };
  patient.onblur = () => run(actions.savePatient);
  patient.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // otherwise Enter would activate the finding that gets the focus
    leaveTextBox();
  };
}

function leaveTextBox() {
  document.activeElement.blur();
  focusFinding();
}

addEventListener("hashchange", () =>
  handleHashChange().catch(({ message }) => showMessage(message, "error")),
);
addEventListener("beforeunload", (event) => {
  if (patientInput.isPending || hasUnsavedSentence()) event.preventDefault();
});

run(async () => {
  const caseId = await parseLocationHash();
  const setup = (session.setup = await requestJson("setup"));
  document.title = `${setup.file} · LangCBM review`;
  setText("file", `${setup.file} · model ${setup.model_version}`);
  initFormatting(setup);
  initImageViewer(setup);
  initFindings(setup, (group, change) =>
    runOnCase(({ findings }) => actions.saveFinding(group, change(findings[group]))),
  );
  initQueue(setup, {
    onOpen: (id) => run(() => actions.navigate(() => openChosenCase(id))),
    onFilter: () => run(() => openFirstListed(0)),
    onPage: (page) => run(() => openFirstListed(page)),
    onLeave: leaveTextBox,
  });
  bindControls(setup);
  initShortcuts([getImageKeyAction, getFindingsKeyAction], leaveTextBox);

  setReviewer(localStorage.getItem("who") ?? "");
  if (!session.reviewer) await promptForName();
  setInterval(poll, POLL_INTERVAL_MS);
  document.addEventListener("visibilitychange", () => document.hidden || poll());
  await openFirstCase(caseId);
  if (setup.warnings.length) showMessage(setup.warnings.join(" "), "warning");
});
