"""The review queue: the cases with status `review` first, with filters, pages and leases.

A lease records which case a browser tab has open, and is shared by every `review` process on the
same results. It only directs reviewers to different cases. `CaseEditor` prevents lost updates
without it, so the lease file is not synced to disk, and a corrupt one counts as empty.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import StringConstraints, TypeAdapter, ValidationError

from langcbm.prediction import Status
from langcbm.review.cases import ReviewSession
from langcbm.review.corrections import CorrectionEntry, ReviewState
from langcbm.serialization import StrictModel

# Browsers run the timers of a background tab only once a minute.
LEASE_SECONDS = 150

_PAGE_SIZE = 50

_STATUS_RANKS: dict[Status, int] = {"review": 0, "scored": 1, "failed": 2}

ReviewerName = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)
]


class Viewer(StrictModel):
    tab_id: Annotated[str, StringConstraints(max_length=64)]
    who: ReviewerName


class Lease(StrictModel):
    who: str
    case_id: str
    expiry_time: float


_LEASES_BY_TAB = TypeAdapter(dict[str, Lease])


class LeaseStore:
    """A hidden file beside the corrections. Use it only inside `CorrectionLog.acquire_lock`."""

    def __init__(self, corrections_path: Path) -> None:
        self._path = corrections_path.with_name(f".{corrections_path.name}.leases")

    def read_active(self) -> dict[str, Lease]:
        """Return the leases that have not expired, by tab id."""
        try:
            leases = _LEASES_BY_TAB.validate_json(self._path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return {}
        return {tab: lease for tab, lease in leases.items() if lease.expiry_time > time.time()}

    def assign_case(self, viewer: Viewer, case_id: str | None) -> None:
        """Replace or renew the lease of `viewer`'s tab. With no `case_id`, end it."""
        leases = self.read_active()
        leases.pop(viewer.tab_id, None)
        if case_id is not None:
            expiry_time = time.time() + LEASE_SECONDS
            leases[viewer.tab_id] = Lease(who=viewer.who, case_id=case_id, expiry_time=expiry_time)
        self._path.write_bytes(_LEASES_BY_TAB.dump_json(leases))


class QueueQuery(StrictModel):
    status: Status | None = None
    progress: Literal["open", "finished", "mine", "unassessable"] | None = None
    """`mine` selects the cases that `viewer` finished."""
    label: str | None = None
    """A reviewer's diagnosis, or else the model's label."""
    search: str = ""
    """Words that must all be in the path, a manifest's cells, the patient id or the diagnosis."""
    page: int = 0
    case_id: str | None = None
    move: Literal["stay", "next", "previous", "next-open"] | None = None
    """Move from `case_id`, or from the top, and return the target's page instead of `page`."""
    viewer: Viewer | None = None
    """Who gets the lease on the move's target, or else on `case_id`. With neither, it ends."""


@dataclass(frozen=True)
class QueueItem:
    id: str
    path: str
    status: Status
    label: str
    progress: str
    by_person: bool
    viewers: list[str]


@dataclass(frozen=True)
class QueuePage:
    """One page of the cases that match a query.

    Attributes:
        found: The id of the case that a move led to.
        viewers: The other reviewers who have that case open, or else `QueueQuery.case_id`.
        leased_count: The number of matching, unfinished cases that other reviewers have open.
        custom_diagnoses: The recorded diagnoses that are not among the model's classes.
        readable: This and the later counts are of all cases, whatever the filter.
    """

    items: list[QueueItem]
    page: int
    pages: int
    matching: int
    found: str | None
    viewers: list[str]
    leased_count: int
    custom_diagnoses: list[str]
    readable: int
    finished: int
    for_review: int
    for_review_open: int


class ReviewQueue:
    def __init__(self, session: ReviewSession) -> None:
        self._session, self._table = session, session.table
        self._leases = LeaseStore(session.corrections.path)
        self._ranks = np.fromiter(map(_STATUS_RANKS.__getitem__, session.statuses), np.int8)
        self._order = np.argsort(self._ranks, kind="stable")
        self._positions = np.argsort(self._order)
        normalized_labels = {
            cell: session.normalize_label(cell) for cell in set(self._table.iter_column("label"))
        }
        self._original_labels = np.array(
            [normalized_labels[c] for c in self._table.iter_column("label")], object
        )
        self._reset()
        self._apply_new_entries()

    def get_page(self, query: QueueQuery) -> QueuePage:
        """Move and take the lease under one lock, so that no two reviewers get the same case."""
        session = self._session
        with session.corrections.acquire_lock():
            self._apply_new_entries()
            viewers = self._get_other_viewers(query.viewer)
            is_leased = np.zeros(len(self._table), bool)
            is_leased[list(viewers)] = True
            is_leased &= self._is_unfinished
            rows = self._order[self._match_rows(query)[self._order]]
            start_row = session.rows_by_case_id.get(query.case_id or "")
            target_index = self._find_move_target(rows, ~is_leased[rows], start_row, query)
            current_row = start_row if target_index is None else int(rows[target_index])
            current_id = None if current_row is None else session.get_case_id(current_row)
            if query.viewer:
                self._leases.assign_case(query.viewer, current_id)
            page_count = max(-(-len(rows) // _PAGE_SIZE), 1)
            page = (
                min(max(query.page, 0), page_count - 1)
                if target_index is None
                else target_index // _PAGE_SIZE
            )
            page_rows = rows[page * _PAGE_SIZE :][:_PAGE_SIZE].tolist()
            for_review = self._ranks == _STATUS_RANKS["review"]
            return QueuePage(
                items=[self._build_item(row, viewers) for row in page_rows],
                page=page,
                pages=page_count,
                matching=len(rows),
                found=None if target_index is None else current_id,
                viewers=[] if current_row is None else viewers.get(current_row, []),
                leased_count=int(np.count_nonzero(is_leased[rows])),
                custom_diagnoses=sorted(set(self._custom_diagnoses.values())),
                readable=int(np.count_nonzero(self._ranks != _STATUS_RANKS["failed"])),
                finished=int(np.count_nonzero(self._is_finished)),
                for_review=int(np.count_nonzero(for_review)),
                for_review_open=int(np.count_nonzero(for_review & ~self._is_finished)),
            )

    def _get_other_viewers(self, viewer: Viewer | None) -> dict[int, list[str]]:
        """Return, by row, the names of the reviewers who have it open in another tab."""
        viewers: dict[int, list[str]] = {}
        for tab_id, lease in self._leases.read_active().items():
            leased_row = self._session.rows_by_case_id.get(lease.case_id)
            if leased_row is not None and (viewer is None or tab_id != viewer.tab_id):
                for row in self._session.rows_by_key[self._table.case_keys[leased_row]]:
                    viewers[row] = sorted({*viewers.get(row, ()), lease.who})
        return viewers

    def _match_rows(self, query: QueueQuery) -> NDArray[np.bool_]:
        matches = np.ones(len(self._table), bool)
        if query.status:
            matches &= self._ranks == _STATUS_RANKS[query.status]
        if query.progress:
            matches &= self._is_unfinished if query.progress == "open" else self._is_finished
        if query.progress == "mine":
            matches &= self._finished_by == (query.viewer.who if query.viewer else "")
        if query.progress == "unassessable":
            matches &= self._is_unassessable
        if query.label is not None:
            matches &= self._labels == query.label
        for word in set(query.search.casefold().split()):
            remaining_rows = np.flatnonzero(matches).tolist()
            texts, typed_texts = self._search_texts, self._typed_texts
            matches[remaining_rows] = [
                word in texts[row] or word in typed_texts[row] for row in remaining_rows
            ]
        return matches

    def _find_move_target(
        self,
        rows: NDArray[np.intp],
        is_free: NDArray[np.bool_],
        start_row: int | None,
        query: QueueQuery,
    ) -> int | None:
        """Return an index into `rows`. `start_row` need not match the filters any longer."""
        offsets = self._positions[rows] - (-1 if start_row is None else self._positions[start_row])
        match query.move:
            case "stay":
                candidates = np.flatnonzero(offsets == 0)
            case "next":
                candidates = np.flatnonzero(is_free & (offsets > 0))
            case "previous":
                candidates = np.flatnonzero(is_free & (offsets < 0))[::-1]
            case "next-open":
                is_available = is_free & self._is_unfinished[rows]
                candidates = np.flatnonzero(is_available & (offsets > 0))
                candidates = candidates if candidates.size else np.flatnonzero(is_available)
            case None:
                return None
        return int(candidates[0]) if candidates.size else None

    @property
    def _is_unfinished(self) -> NDArray[np.bool_]:
        return np.asarray(~self._is_finished & (self._ranks != _STATUS_RANKS["failed"]))

    @cached_property
    def _search_texts(self) -> list[str]:
        columns = [self._table.iter_column("path"), *self._table.get_id_columns()]
        return [" ".join(cells).casefold() for cells in zip(*columns, strict=True)]

    def _build_item(self, row: int, viewers: Mapping[int, list[str]]) -> QueueItem:
        key = self._table.case_keys[row]
        review_state = self._session.corrections.get_review_state(key)
        return QueueItem(
            id=self._session.get_case_id(row),
            path=key.path,
            status=self._session.statuses[row],
            label=self._labels[row],
            progress=review_state.progress,
            by_person=bool(review_state.diagnosis),
            viewers=viewers.get(row, []),
        )

    def _reset(self) -> None:
        self._entries: list[CorrectionEntry] = self._session.corrections.entries
        self._applied_entry_count = 0
        self._labels = self._original_labels.copy()
        self._is_finished = np.zeros(len(self._table), bool)
        self._is_unassessable = np.zeros(len(self._table), bool)
        self._finished_by = np.full(len(self._table), None, object)
        self._typed_texts = [""] * len(self._table)
        self._custom_diagnoses: dict[int, str] = {}

    def _apply_new_entries(self) -> None:
        """Update only the cases of new entries, so that the cost does not grow with the log."""
        corrections = self._session.corrections
        corrections.refresh()
        if corrections.entries is not self._entries:
            self._reset()
        new_entries = self._entries[self._applied_entry_count :]
        self._applied_entry_count += len(new_entries)
        for key in {entry.key for entry in new_entries}:
            review_state = corrections.get_review_state(key)
            for row in self._session.rows_by_key.get(key, ()):
                if self._table.statuses[row] != "failed":
                    self._update_row(row, review_state)

    def _update_row(self, row: int, review_state: ReviewState) -> None:
        diagnosis = review_state.diagnosis
        self._is_finished[row] = review_state.finished_by is not None
        self._finished_by[row] = review_state.finished_by
        self._is_unassessable[row] = review_state.is_unassessable
        self._typed_texts[row] = f"{review_state.patient or ''} {diagnosis or ''}".casefold()
        self._labels[row] = diagnosis or self._get_model_label(row, review_state)
        self._custom_diagnoses.pop(row, None)
        if diagnosis and diagnosis not in self._session.classes:
            self._custom_diagnoses[row] = diagnosis

    def _get_model_label(self, row: int, review_state: ReviewState) -> str:
        return (
            "" if review_state.is_unassessable else self._session.get_case(row).revised.label or ""
        )
