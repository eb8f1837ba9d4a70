// Renders one case, except its image.

import { renderChart } from "./chart.js";
import { byId, createElement, setText } from "./dom.js";
import { renderFindings } from "./findings.js";
import { formatDifference, formatEntry, formatPercent, formatGroupName } from "./format.js";

export function renderCase(view, reviewer) {
  byId("case").hidden = false;
  byId("review-panel").hidden = byId("description-panel").hidden = view.status === "failed";
  setText("path", view.path);
  const ids = Object.entries(view.ids).filter(([, cell]) => cell);
  setText("ids", ids.map(([name, cell]) => `${name}: ${cell}`).join(" · "));
  setText("reason", view.reason);
  setText("description", view.description || "The model wrote nothing.");
  renderFindings(view, reviewer);
  renderSuggestion(view);
  renderDecision(view, reviewer);
  renderChart(view);
  renderHistory(view);
}

/** Lists the other viewers of the case, and the entries added since it was opened. */
export function renderColleagues(viewers, arrivedEntries, reviewer) {
  const lines = arrivedEntries.slice(-3).map((entry) => {
    const author = entry.who === reviewer ? "You, in another tab," : entry.who;
    return `${author} just ${entry.undoes ? "undid a change" : "saved"}: ${formatEntry(entry)}.`;
  });
  if (viewers.length) lines.unshift(`This case is also open with ${viewers.join(", ")}.`);
  // Assigning the same text would make a screen reader repeat it.
  if (byId("colleagues").textContent !== lines.join("\n")) setText("colleagues", lines.join("\n"));
}

function renderSuggestion(view) {
  const { label, first_label: originalLabel, confidence } = view;
  const notes = [
    confidence === null ? "" : `${formatPercent(confidence)} sure`,
    originalLabel && label && originalLabel !== label
      ? `was ${originalLabel} before the corrections`
      : "",
  ];
  setText("label", label ?? "nothing");
  byId("label").classList.toggle("muted", label === null);
  setText("confidence", notes.filter(Boolean).join(" · "));
  setText("confidence-warning", view.confidence_warning);
  setText("hint", formatHint(view));
  byId("override-ood").hidden = !view.withheld;
  byId("suggested-finding").hidden =
    view.worth_checking === null || Object.keys(view.findings).length < 2;
}

function formatHint({ withheld, label, change, findings }) {
  if (withheld) return "It cannot be trusted on a picture like this.";
  if (label === null) {
    const missing = Object.keys(findings).filter((group) => findings[group].answer === null);
    if (!missing.length) return "Confirm a finding, and the model will work from those below.";
    return missing.length > 3
      ? `It needs an answer for ${missing.length} more findings.`
      : `It needs an answer for: ${missing.map(formatGroupName).join(", ")}.`;
  }
  if (change) {
    const differences = Object.entries(change.corrections).map(([group, answer]) =>
      formatDifference(group, findings[group].answer, answer),
    );
    const prefix = differences.length > 2 ? `${differences.length} changes: ` : "";
    const separator = prefix ? " " : " and ";
    return `It would suggest ${change.label} given ${prefix}${differences.join(separator)}`;
  }
  const hasUnreviewed = Object.values(findings).some((finding) => finding.by === null);
  return hasUnreviewed ? "No change to the unchecked findings would alter it." : "";
}

function renderDecision({ label, diagnosis, unassessable, finished_by: by }, reviewer) {
  const author = by === reviewer ? "you" : by;
  const outcome = unassessable ? "Cannot be assessed" : diagnosis;
  const differs = diagnosis && label && diagnosis !== label ? ", unlike the model’s" : "";
  byId("decision").classList.toggle("finished", by !== null);
  byId("diagnosis").replaceChildren(
    ...(by === null
      ? ["No diagnosis recorded yet."]
      : [createElement("strong", {}, outcome), ` recorded by ${author}${differs}`]),
  );
  byId("accept").hidden = label === null;
  setText("accept-text", `Finish as ${label}`);
  setText("other-diagnosis-text", label === null ? "Give a diagnosis…" : "Other…");
}

function renderHistory({ history, standing: activeIds, model_version: version }) {
  const items = history
    .filter((entry) => entry.action !== "undo")
    .map((entry) => {
      const when = new Date(entry.when).toLocaleString([], {
        dateStyle: "medium",
        timeStyle: "short",
      });
      const isActive = activeIds.includes(entry.id);
      const notes = [entry.who, when];
      if (entry.model_version !== version) notes.push(`beside model ${entry.model_version}`);
      if (!isActive) notes.push("undone");
      const text = createElement(isActive ? "span" : "s", {}, formatEntry(entry));
      return createElement(
        "li",
        {},
        text,
        createElement("div", { className: "muted" }, notes.join(", ")),
      );
    });
  byId("history-panel").hidden = !items.length;
  byId("history").replaceChildren(...items.reverse());
}
