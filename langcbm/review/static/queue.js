// The list of cases, its filters and its pages.

import { requestJson, request } from "./api.js";
import { byId, createElement, setText } from "./dom.js";
import { formatCount } from "./format.js";

const SEARCH_DEBOUNCE_MS = 200;
const TAGS = {
  finished: ["reviewer", "Done"],
  unassessable: ["reviewer", "Cannot assess"],
  started: ["warning", "Started"],
  review: ["warning", "Needs a look"],
  failed: ["error", "Unreadable"],
  scored: ["", ""],
};

const [filters, list, search, labels] = ["filters", "queue", "search", "labels"].map(byId);
const viewer = { tab_id: crypto.randomUUID(), who: "" };
let currentPage = { page: 0, items: [], viewers: [] };
let currentId = null;
let classes = [];

export function initQueue(setup, { onOpen, onFilter, onPage, onLeave }) {
  let debounceTimer;
  let isUsingKeyboard = false;
  classes = setup.classes;
  // Not in the URL, since a search may hold a patient id.
  const storedFilters = JSON.parse(sessionStorage.getItem("filters")) ?? {};
  renderLabelOptions([], storedFilters.label ?? "");
  for (const [name, value] of Object.entries(storedFilters)) filters.elements[name].value = value;

  const applyFilters = (delayMs = 0) => {
    sessionStorage.setItem("filters", JSON.stringify(getFilters()));
    clearTimeout(debounceTimer);
    if (delayMs) debounceTimer = setTimeout(onFilter, delayMs);
    else onFilter();
  };
  filters.onpointerdown = () => (isUsingKeyboard = false);
  filters.onkeydown = (event) => {
    isUsingKeyboard = true;
    if (event.key !== "Escape" || event.target !== search || !search.value) return;
    event.preventDefault();
    search.value = "";
    applyFilters();
  };
  filters.oninput = ({ target }) => {
    // Arrows step through a list's options, so the keyboard keeps its focus there.
    if (target !== search && !isUsingKeyboard) onLeave();
    applyFilters(target === search ? SEARCH_DEBOUNCE_MS : 0);
  };
  filters.onsubmit = (event) => {
    event.preventDefault();
    onLeave();
    applyFilters();
  };
  byId("previous-page").onclick = () => onPage(currentPage.page - 1);
  byId("next-page").onclick = () => onPage(currentPage.page + 1);
  list.onclick = ({ target }) => target.closest("button") && onOpen(target.closest("button").value);
  // A query without a case ends this tab's lease. If it is lost, the lease expires.
  addEventListener("pagehide", () => {
    if (viewer.who) request("queue", { viewer }, { keepalive: true }).catch(() => {});
  });
}

export function setViewerName(name) {
  viewer.who = name;
}

const getFilters = () => Object.fromEntries([...new FormData(filters)].filter(([, text]) => text));

/** Shows the page that a move leads to, or else `page`, and renews the lease on the case. */
export async function loadQueue(overrides = {}) {
  const query = {
    ...getFilters(),
    page: currentPage.page,
    case_id: currentId,
    viewer,
    ...overrides,
  };
  const previousItems = currentPage.items;
  const reply = await requestJson("queue", query);
  currentPage = reply.page;
  setText("results-warning", reply.warning);
  renderSummary(currentPage);
  renderLabelOptions(currentPage.custom_diagnoses, labels.value);
  const { page, pages, matching } = currentPage;
  const position = pages > 1 ? `, page ${formatCount(page + 1)} of ${formatCount(pages)}` : "";
  const summary = `${formatCount(matching)} ${matching === 1 ? "case" : "cases"}${position}`;
  if (byId("page").textContent !== summary) setText("page", summary);
  byId("previous-page").disabled = page === 0;
  byId("next-page").disabled = page + 1 === pages;
  if (JSON.stringify(currentPage.items) !== JSON.stringify(previousItems))
    renderItems(currentPage.items);
  return currentPage;
}

export const getViewers = () => currentPage.viewers;
export const getLeasedCount = () => currentPage.leased_count;

export function markCurrent(caseId) {
  currentId = caseId;
  for (const button of list.querySelectorAll("button")) updateCurrentState(button);
  const current = list.querySelector("[aria-current]");
  // On a narrow screen the list lies below the case, which must stay in view.
  if (current && document.body.scrollHeight <= innerHeight)
    current.scrollIntoView({ block: "nearest" });
}

function updateCurrentState(button) {
  const current = button.value === currentId;
  return Object.assign(button, { ariaCurrent: current || null, tabIndex: current ? 0 : -1 });
}

/** The selected diagnosis remains an option even when no case has it any longer. */
function renderLabelOptions(customDiagnoses, selected) {
  const names = [...new Set(["", ...classes, ...customDiagnoses, selected])];
  if (JSON.stringify(names) === JSON.stringify([...labels.options].map(({ value }) => value)))
    return;
  labels.replaceChildren(...names.map((name) => new Option(name || "Any diagnosis", name)));
  labels.value = selected;
}

function renderItems(items) {
  const focusedId = list.querySelector(":focus")?.value;
  list.replaceChildren(...items.map(createItem));
  if (focusedId) list.querySelector(`[value="${focusedId}"]`)?.focus({ preventScroll: true });
}

function createItem({ id, path, status, label, progress, by_person: byPerson, viewers }) {
  const isLeased = viewers.length > 0 && ["", "started"].includes(progress);
  const [tagClass, tag] = isLeased
    ? ["colleague", `With ${viewers.join(", ")}`]
    : TAGS[progress || status];
  const button = createElement(
    "button",
    { value: id, title: path },
    createElement("span", { className: "path" }, createElement("bdi", {}, path)),
    createElement("span", { className: "label" }, label && !byPerson ? `Model: ${label}` : label),
    createElement("span", { className: `tag ${tagClass}` }, tag),
  );
  return createElement("li", {}, updateCurrentState(button));
}

function renderSummary({
  readable,
  finished,
  for_review: reviewCount,
  for_review_open: openCount,
}) {
  const all = `${formatCount(finished)} of ${formatCount(readable)}`;
  const [value, max] = openCount ? [reviewCount - openCount, reviewCount] : [finished, readable];
  Object.assign(byId("progress"), { max: max || 1, value });
  const remaining = openCount
    ? `${formatCount(openCount)} still ${openCount === 1 ? "needs" : "need"} a look`
    : "None needs a look";
  setText("summary", `${remaining} · ${all} done`);
}
