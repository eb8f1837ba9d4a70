// The modal dialogs: a generic prompt, the diagnosis picker and the list of shortcuts.

import { byId, setText } from "./dom.js";

const equalsIgnoringCase = (a, b) => a.toLowerCase() === b.toLowerCase();

/** Resolves to whether the reviewer confirmed. */
function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

/** With `input`, resolves to the typed text, and otherwise to true. Cancelling gives null. */
export async function showPrompt(options) {
  const { title, text, confirmLabel, input, canCancel = true, isDestructive = false } = options;
  const textInput = byId("prompt-input");
  setText("prompt-title", title);
  setText("prompt-text", text);
  setText("prompt-confirm", confirmLabel);
  byId("prompt-cancel").hidden = !canCancel;
  Object.assign(textInput, { hidden: !input, disabled: !input }, input);
  const confirmation = showDialog(byId("prompt"));
  textInput.select();
  if (isDestructive) byId("prompt-cancel").focus(); // so that a second Enter destroys nothing
  if (!(await confirmation)) return null;
  return input ? textInput.value.trim() : true;
}

export async function chooseDiagnosis(classes) {
  const [dialog, textInput, list] = ["choose", "choose-input", "choose-list"].map(byId);
  textInput.value = "";
  textInput.oninput = () => {
    const query = textInput.value.trim();
    const getMatchIndex = (name) => name.toLowerCase().indexOf(query.toLowerCase());
    const matches = classes.filter((name) => getMatchIndex(name) >= 0);
    // "tri" must offer "triangle" before "no triangle".
    const isExact = (name) => equalsIgnoringCase(name, query);
    matches.sort((a, b) => isExact(b) - isExact(a) || getMatchIndex(a) - getMatchIndex(b));
    list.replaceChildren(...matches.map((name) => new Option(name, name)));
    if (query && !isExact(matches[0] ?? "")) {
      list.add(new Option(`“${query}”, which the model does not know`, query));
    }
    list.selectedIndex = query ? 0 : -1;
  };
  textInput.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    list.selectedIndex = Math.min(Math.max(list.selectedIndex + step, 0), list.length - 1);
  };
  list.ondblclick = () => list.value && dialog.close("yes");
  list.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    list.ondblclick();
  };
  textInput.oninput();
  return (await showDialog(dialog)) ? list.value : null;
}

export const showShortcuts = () => showDialog(byId("keys"));
