// Text inputs with content that the server has not stored. No refresh or move may discard it.

import { byId } from "./dom.js";

class PendingInput {
  /** The time of the first unsaved keystroke, or null if there is none. */
  startTime = null;

  constructor(id) {
    this.input = byId(id);
    this.input.addEventListener("input", () => (this.startTime ??= performance.now()));
  }

  get isPending() {
    return this.startTime !== null;
  }

  get text() {
    return this.input.value.trim();
  }

  markFailed() {
    this.input.ariaInvalid = true;
  }

  reset(text) {
    if (this.input.value !== text) this.input.value = text; // assigning would move the caret
    this.input.ariaInvalid = this.startTime = null;
  }
}

export const patientInput = new PendingInput("patient");
export const sentenceInput = new PendingInput("sentence");

export const hasUnsavedSentence = () => sentenceInput.isPending && sentenceInput.text !== "";

/** Text typed while `task` changes the open case could end up in either case. */
export async function withInputsLocked(task) {
  patientInput.input.readOnly = sentenceInput.input.readOnly = true;
  try {
    return await task();
  } finally {
    patientInput.input.readOnly = sentenceInput.input.readOnly = false;
  }
}
