// Formats groups, values, probabilities and correction entries for display.

const groups = new Map();

export function initFormatting(setup) {
  for (const group of setup.groups) groups.set(group.name, group);
}

export function formatGroupName(group) {
  const spaced = group.replaceAll("_", " ");
  return spaced.charAt(0).toUpperCase() + spaced.slice(1);
}

export const toValueList = (answer) => (answer === null ? [] : [answer].flat());
export const isEqual = (a, b) => JSON.stringify(a) === JSON.stringify(b);

export function formatValue(group, answer) {
  if (answer === null) return "not stated";
  const choices = groups.get(group)?.choices ?? [];
  const getWord = (value) => choices.find((choice) => choice.value === value)?.word ?? value;
  return toValueList(answer).map(getWord).join(", ") || "none";
}

export const formatFinding = (group, answer) =>
  `${formatGroupName(group)}: ${formatValue(group, answer)}`;

export const formatFindings = (concepts) =>
  Object.entries(concepts)
    .map((pair) => formatFinding(...pair))
    .join("; ");

export const getSentence = (group, value) =>
  groups.get(group).choices.find((choice) => choice.value === value).sentence;

/** Describes the change of a group's value from `from` to `to`. */
export function formatDifference(group, from, to) {
  if (!Array.isArray(to)) return `“${getSentence(group, to)}”`;
  const [added, removed] = [
    [to, from],
    [from, to],
  ].map(([a, b]) => a.filter((v) => !b.includes(v)));
  const parts = [
    ...added.map((value) => formatValue(group, value)),
    ...removed.map((value) => `not ${formatValue(group, value)}`),
  ];
  return `“${formatGroupName(group)}: ${parts.join(", ")}”`;
}

/** Rounded down, and never 100%, so that the confidence is never overstated. */
export const formatPercent = (probability) =>
  probability > 0.99 ? ">99%" : `${Math.floor(100 * probability + 1e-6)}%`;

export const formatCount = (number) => number.toLocaleString("en");

export function formatEntry({ changes }) {
  const isConfirmation = (change) =>
    change.field.startsWith("concept.") && isEqual(change.old, change.new);
  const confirmed = changes.filter(isConfirmation);
  const parts = changes.filter((change) => !isConfirmation(change)).map(formatChange);
  if (confirmed.length === 1) parts.push(`${formatChange(confirmed[0])} confirmed`);
  if (confirmed.length > 1) parts.push(`${confirmed.length} findings confirmed`);
  return parts.join("; ");
}

/** Returns the status message for when `entry` of the case `view` is stored. */
export function formatOutcome(entry, view) {
  const undoneEntry = view.history.find(({ id }) => id === entry.undoes);
  return undoneEntry ? `Undone. ${formatEntry(undoneEntry)}.` : `Saved. ${formatEntry(entry)}.`;
}

function formatChange({ field, old, new: newValue }) {
  if (field === "vouched") return newValue ? "Picture vouched for" : "Suggestion withheld again";
  if (field === "unassessable")
    return newValue ? "Cannot be assessed" : "Open for assessment again";
  if (field === "patient") return `Patient id: ${newValue ?? "none"}`;
  if (field === "diagnosis") return newValue ? `Diagnosis: ${newValue}` : "No diagnosis";
  const group = field.slice("concept.".length);
  if (newValue === null) return `${formatGroupName(group)} left to the model`;
  if (isEqual(old, newValue)) return formatFinding(group, newValue);
  return `${formatFinding(group, old)} → ${formatValue(group, newValue)}`;
}

/** Returns the status message for a typed sentence, and whether all of it was matched. */
export function formatParsedCorrection({ concepts, unplaced, contradicted, undecided }) {
  const understood = formatFindings(concepts);
  const problems = [
    ...unplaced.map((text) => `Not understood: “${text}”`),
    ...contradicted.map(
      (group) => `${formatGroupName(group)}: that says two things that cannot both hold.`,
    ),
    ...undecided.map(
      (group) => `${formatGroupName(group)}: say what it is, not only what it is not.`,
    ),
  ];
  const isComplete = Boolean(understood) && !problems.length;
  const outcome = understood ? `Saved. ${understood}.` : "Nothing was changed.";
  return { isComplete, text: [outcome, ...problems].join(" ") };
}
