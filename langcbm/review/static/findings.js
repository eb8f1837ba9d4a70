// A row of choices for each group. Rows are built once, so that the focus survives each update.

import { byId, createElement, setText } from "./dom.js";
import { formatValue, formatPercent, isEqual, formatGroupName, toValueList } from "./format.js";

const MIN_SHOWN_PROBABILITY = 0.02;

const rows = [];
let currentIndex = 0;

/** `saveChange(group, change)` must save `change(finding)` as the group's value. */
export function initFindings(setup, saveChange) {
  for (const [index, group] of setup.groups.entries()) {
    const groupName = formatGroupName(group.name);
    const row = { group, note: createElement("span", { className: "note", id: `note-${index}` }) };
    row.digits = getShortcutDigits(group);
    row.choices = group.choices.map((choice, choiceIndex) =>
      createChoiceButton(choice, row.digits[choiceIndex], () =>
        saveChange(group.name, (finding) => applyChoice(group, choice, finding)),
      ),
    );
    row.withdraw = () => saveChange(group.name, () => null);
    row.confirm = () => saveChange(group.name, getConfirmedValue);
    row.confirmButton = createElement(
      "button",
      { className: "confirm", tabIndex: -1 },
      createKeyHint("C"),
    );
    row.confirmButton.ariaLabel = `Confirm ${groupName}`;
    row.confirmButton.title = row.confirmButton.ariaLabel;
    row.confirmButton.onclick = row.confirm;
    row.withdrawButton = createElement("button", { className: "withdraw plain", tabIndex: -1 });
    row.withdrawButton.ariaLabel = row.withdrawButton.title = `Leave ${groupName} to the model`;
    row.withdrawButton.onclick = row.withdraw;
    row.node = createElement(
      "div",
      { className: "finding", role: "group", ariaLabel: groupName },
      createElement("div", {}, createElement("span", { className: "name" }, groupName), row.note),
      createElement("div", { className: "choices" }, ...row.choices),
      row.withdrawButton,
      row.confirmButton,
    );
    row.node.setAttribute("aria-describedby", row.note.id);
    row.node.addEventListener("focusin", () => setCurrentRow(index));
    rows.push(row);
  }
  byId("findings").prepend(...rows.map((row) => row.node));
}

export function renderFindings(view, reviewer) {
  for (const { group, node, note, choices } of rows) {
    const finding = view.findings[group.name];
    node.classList.toggle("reviewed", finding.by !== null);
    note.textContent = formatNote(group.name, finding, view, reviewer);
    for (const [choiceIndex, { value }] of group.choices.entries()) {
      const isNone = value === null && isEqual(finding.answer, []);
      const isPressed = isNone || toValueList(finding.answer).includes(value);
      const wasNone = value === null && isEqual(finding.first, []);
      const probability = wasNone ? finding.probability : finding.probabilities[value];
      choices[choiceIndex].ariaPressed = isPressed;
      choices[choiceIndex].querySelector("small").textContent =
        probability >= MIN_SHOWN_PROBABILITY ? formatPercent(probability) : "";
    }
  }
  const checked = Object.values(view.findings).filter((finding) => finding.by !== null);
  setText("checked", `${checked.length} of ${rows.length} checked`);
}

/** With no name, the current row. A text box keeps the focus, or its letters would be shortcuts. */
export function focusFinding(name) {
  const index = rows.findIndex((row) => row.group.name === name);
  focusRow(index < 0 ? currentIndex : index);
}

export function getFindingsKeyAction(key) {
  const row = rows[currentIndex];
  const step = { ArrowUp: -1, ArrowDown: 1, ArrowLeft: -1, ArrowRight: 1 }[key];
  // Arrows scroll the description, the chart or the history while it has the focus.
  if (!row.node.checkVisibility() || (step && document.activeElement.matches("div[tabindex]"))) {
    return null;
  }
  if (key === "ArrowUp" || key === "ArrowDown") return () => focusRow(currentIndex + step);
  if (step) {
    const buttons = [...row.choices, row.confirmButton];
    return () => buttons[buttons.indexOf(document.activeElement) + step]?.focus();
  }
  if (row.digits.includes(key)) return () => activateButton(row.choices[row.digits.indexOf(key)]);
  return { c: row.confirm, Delete: row.withdraw }[key];
}

function activateButton(button) {
  button.focus();
  button.click();
}

function focusRow(index) {
  if (!rows[index]) return;
  const tabStop = setCurrentRow(index);
  if (!document.activeElement.matches(":is(nav, main) :is(input, select)"))
    tabStop.focus({ preventScroll: true });
  rows[index].node.scrollIntoView({ block: "nearest" });
}

/** Returns the findings' only tab stop: the button of the current row's value. */
function setCurrentRow(index) {
  rows[currentIndex].node.classList.remove("current");
  for (const button of rows[currentIndex].choices) button.tabIndex = -1;
  const { node, choices } = rows[(currentIndex = index)];
  const tabStop = choices.find((button) => button.ariaPressed === "true") ?? choices[0];
  node.classList.add("current");
  tabStop.tabIndex = 0;
  return tabStop;
}

function getConfirmedValue({ answer }) {
  if (answer === null) throw new Error("Choose a value first.");
  return answer;
}

function applyChoice(group, { value }, { answer }) {
  if (!group.several) return value;
  if (value === null) return [];
  const values = toValueList(answer);
  return values.includes(value) ? values.filter((other) => other !== value) : [...values, value];
}

function formatNote(name, { answer, first, by }, view, reviewer) {
  if (by === null) {
    if (answer === null) return "Needs an answer";
    return name === view.worth_checking && rows.length > 1 ? "Most worth checking" : "";
  }
  const attribution = by === reviewer ? "" : ` by ${by}`;
  if (isEqual(answer, first)) return `Confirmed${attribution}`;
  return first === null
    ? `Answered${attribution}`
    : `Changed${attribution} from ${formatValue(name, first)}`;
}

const createKeyHint = (key) => createElement("kbd", { ariaHidden: "true" }, key);

/** A count or grade uses its digit as the shortcut: key 3 for value 2 would cause errors. */
function getShortcutDigits({ choices }) {
  const valueDigits = choices.map(({ value }) => /^\D*(\d)\D*$/.exec(value)?.[1]);
  const areDistinct =
    valueDigits.every(Boolean) && new Set(valueDigits).size === valueDigits.length;
  return areDistinct ? valueDigits : [..."123456789"].slice(0, choices.length);
}

function createChoiceButton({ word, sentence }, digit, onclick) {
  const parts = [
    createElement("span", {}, word),
    createElement("small"),
    ...(digit ? [createKeyHint(digit)] : []),
  ];
  return createElement("button", { title: sentence, tabIndex: -1, onclick }, ...parts);
}
