// The reviewer's actions on the open case. Each one reads the case when its queued task runs.

import { STATUS } from "./api.js";
import { showPrompt, chooseDiagnosis } from "./dialogs.js";
import { showMessage } from "./dom.js";
import { hasUnsavedSentence, patientInput, sentenceInput, withInputsLocked } from "./inputs.js";
import { focusFinding } from "./findings.js";
import { getLeasedCount, loadQueue } from "./queue.js";
import {
  fetchCase,
  moveToCase,
  openCase,
  postToCase,
  resolveUnconfirmedChange,
  sendChange,
  session,
} from "./session.js";
import { formatValue, formatFinding, formatOutcome, formatParsedCorrection } from "./format.js";

/** The length of `session.changes` when the reviewer last chose a case. */
let changeCountAtNavigation = 0;

const toFields = (concepts) =>
  Object.fromEntries(Object.entries(concepts).map(([group, value]) => [`concept.${group}`, value]));

const getReviewerEntries = (view) =>
  view.history.filter(
    (entry) => entry.who === session.reviewer && view.standing.includes(entry.id),
  );

function requireImage() {
  if (!session.imageError) return;
  throw new Error(
    `Without its picture this case cannot be reviewed. ${session.imageError.message}`,
  );
}

async function saveValues(values, action = "set") {
  requireImage();
  const { entry } = await sendChange("say", { said: values, action });
  if (entry) showMessage(formatOutcome(entry, session.view), "saved");
  else showMessage("That was recorded already.");
  await loadQueue();
}

export const saveFinding = (group, answer) => saveValues(toFields({ [group]: answer }));

export function confirmAll({ findings }) {
  const unreviewed = Object.entries(findings).filter(
    ([, { by, answer }]) => by === null && answer !== null,
  );
  const concepts = Object.fromEntries(unreviewed.map(([group, { answer }]) => [group, answer]));
  return saveValues(toFields(concepts));
}

/** Until it is stored, the id stays in its input, marked as not saved. */
export async function savePatient() {
  const { text, startTime } = patientInput;
  if (startTime === null) return;
  if (text === (session.view.patient ?? "")) return patientInput.reset(text);
  try {
    const { entry } = await sendChange("say", { said: { patient: text } }, { time: startTime });
    if (patientInput.text === text) patientInput.reset(session.view.patient ?? "");
    if (entry) showMessage(formatOutcome(entry, session.view), "saved");
  } catch (error) {
    const keepsColleagueId = error.status === STATUS.CONFIRMATION_REQUIRED;
    if (keepsColleagueId) patientInput.reset(session.view.patient ?? "");
    else patientInput.markFailed();
    throw error;
  }
}

export async function saveSentence() {
  const { text, startTime } = sentenceInput;
  if (!text) return;
  requireImage();
  const options = { time: startTime ?? undefined, isSlow: true };
  const { understanding } = (await sendChange("sentence", { text }, options)).reply;
  const { isComplete, text: outcome } = formatParsedCorrection(understanding);
  showMessage(`${outcome} Esc leaves the text box.`, isComplete ? "saved" : "warning");
  if (sentenceInput.text === text) sentenceInput.reset(isComplete ? "" : text);
  if (isComplete) focusFinding(Object.keys(understanding.concepts)[0]);
  await loadQueue();
}

/** Runs `task`, which may open another case, unless that would discard unsaved input. */
function leaveCase(task) {
  return withInputsLocked(async () => {
    if (session.imageError?.status !== STATUS.GONE) {
      await savePatient();
      if (hasUnsavedSentence()) {
        throw new Error("Your sentence is not saved. Press Enter in its box, or clear it.");
      }
    }
    return task();
  });
}

/** As `leaveCase`, for a move that the reviewer asks for. */
export function navigate(task) {
  return leaveCase(async () => {
    await task();
    changeCountAtNavigation = session.changes.length;
  });
}

/** With `isSuggestion`, the server checks that the diagnosis is still the model's suggestion. */
export function finishCase(values, isSuggestion = false) {
  requireImage();
  return leaveCase(async () => {
    const { entry } = await sendChange("say", { said: values, is_suggestion: isSuggestion });
    const { id: caseId, path } = session.view;
    if (!entry) {
      // The same assessment was active already. Undo must still apply to that entry.
      const isAssessment = ({ changes }) => changes.some(({ field }) => field in values);
      session.changes.push({
        caseId,
        entryId: getReviewerEntries(session.view).findLast(isAssessment).id,
      });
    }
    const saved = `Saved. ${path}: ${values.diagnosis ?? "cannot be assessed"}.`;
    showMessage(saved, "saved");
    const hasMoved = await moveToCase("next-open").catch((error) => {
      throw new Error(`${saved} The next case did not open. ${error.message}`);
    });
    const remainder = getLeasedCount() ? ", or open with a colleague" : "";
    if (!hasMoved) showMessage(`${saved} Every case in this list is done${remainder}.`, "saved");
  });
}

export async function finishWithOtherDiagnosis() {
  requireImage();
  const diagnosis = await chooseDiagnosis(session.setup.classes);
  if (diagnosis) await finishCase({ diagnosis });
}

export async function overrideOod() {
  const text =
    "It is unlike the pictures that the model learnt from, so its suggestion may be wrong " +
    "however sure it seems. Go on only if it is the kind of picture that this model is for. " +
    "Your name is recorded with that.";
  if (
    !(await showPrompt({ title: "Vouch for this picture?", text, confirmLabel: "I vouch for it" }))
  )
    return;
  await saveValues({ vouched: true });
  focusFinding(session.view.worth_checking);
}

export async function rereadImage({ findings }) {
  showMessage("The model is looking at the picture again. The first time takes a while…");
  const { concepts } = await postToCase("reread", {}, { isSlow: true });
  if (!Object.keys(concepts).length) return showMessage("It reads the other findings as before.");
  showMessage("");
  const lines = Object.entries(concepts).map(
    ([group, value]) =>
      `${formatFinding(group, findings[group].answer)} → ${formatValue(group, value)}`,
  );
  const text =
    "Given your findings, it would change these. If you accept, they count as checked by you.\n\n" +
    lines.join("\n");
  if (await showPrompt({ title: "The model looked again", text, confirmLabel: "Accept" })) {
    await saveValues(toFields(concepts), "accept");
  }
}

export async function undo() {
  if (await resolveUnconfirmedChange()) return;
  const target = session.view && (await findUndoTarget());
  if (!target) return showMessage("You have nothing to undo here.");
  if (target.caseId !== session.view.id) await leaveCase(() => openCase(target.caseId));
  const { entry } = await sendChange("undo", { target_id: target.entryId });
  showMessage(entry ? formatOutcome(entry, session.view) : "That was undone already.", "saved");
  await loadQueue({ move: "stay" });
}

/** The latest change in this tab. In a case that the reviewer chose since, their latest there. */
async function findUndoTarget() {
  const entryId = getReviewerEntries(session.view).at(-1)?.id;
  while (session.changes.length > (entryId ? changeCountAtNavigation : 0)) {
    const change = session.changes.at(-1);
    if (await canUndo(change)) return change;
    session.changes.pop();
    changeCountAtNavigation = Math.min(changeCountAtNavigation, session.changes.length);
  }
  return entryId && { caseId: session.view.id, entryId };
}

async function canUndo({ caseId, entryId }) {
  try {
    const view = caseId === session.view.id ? session.view : await fetchCase(caseId);
    return getReviewerEntries(view).some(({ id }) => id === entryId);
  } catch (error) {
    if (error.status !== STATUS.GONE) throw error;
    return false;
  }
}
