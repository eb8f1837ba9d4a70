// Keyboard shortcuts. A control with `data-key` handles that key, and `handlers` get the rest.

import { byId, createElement } from "./dom.js";

// Holding one of these down is harmless. Any other would write an entry at each repeat.
const REPEATABLE_KEYS = /^(Arrow.*|[np+\-[\]])$/;
const KEY_ALIASES = { "=": "+", Backspace: "Delete" };

export function initShortcuts(handlers, leaveTextBox) {
  const controls = new Map();
  for (const control of document.querySelectorAll("[data-key]")) {
    const { key } = control.dataset;
    const hint = createElement("kbd", { ariaHidden: "true" }, key.toUpperCase());
    controls.set(key, control);
    control.ariaKeyShortcuts = key === "+" ? "Plus" : key;
    (control.matches("input") ? control.parentElement : control).append(hint);
  }

  const letters = byId("letters");
  letters.checked = localStorage.getItem("letters") !== "off";
  letters.onchange = () => localStorage.setItem("letters", letters.checked ? "on" : "off");

  // The second click of a double click would repeat a change, or hit the next case's button.
  const ignoreRepeatedClick = (event) => {
    if (event.detail < 2 || !event.target.closest(":is(#review-panel, footer, dialog) button"))
      return;
    event.preventDefault();
    event.stopPropagation();
  };
  document.addEventListener("click", ignoreRepeatedClick, { capture: true });

  document.addEventListener("keydown", (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
    if (document.querySelector("dialog[open]") || event.isComposing) return;
    if (event.target.matches("input, select")) {
      if (event.key === "Escape") return leaveTextBox();
      // A list keeps its arrows and Space. A letter would choose an option, so it is a shortcut.
      if (event.target.matches("input") || !/^\S$/.test(event.key) || !letters.checked) return;
      if (!event.ctrlKey && !event.metaKey && !event.altKey) event.preventDefault();
    }
    const key = normalizeKey(event, letters.checked);
    if (key === null) return;
    const control = controls.get(key);
    const action = control
      ? () => activateControl(control)
      : handlers.map((handler) => handler(key, event)).find(Boolean);
    if (!action) return;
    event.preventDefault();
    if (!event.repeat || REPEATABLE_KEYS.test(key)) action();
  });
}

function normalizeKey(event, lettersAllowed) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  // Many keyboards need AltGr for `[`, and Windows reports it as Ctrl and Alt.
  const hasModifier = (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
  if (hasModifier) return key === "z" && !event.shiftKey ? "u" : null;
  if (key.length === 1 && !lettersAllowed) return null;
  if (event.altKey && /^(\w|Arrow.*)$/.test(key)) return null;
  return KEY_ALIASES[key] ?? key;
}

function activateControl(control) {
  if (!control.checkVisibility()) return;
  if (control.matches("input")) control.focus();
  else control.click();
}
