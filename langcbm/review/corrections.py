"""The correction log: an append-only JSON Lines file beside the results, shared by processes.

Each line is a `CorrectionEntry`. Replaying the entries of one case gives its `ReviewState`.
"""

import json
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from threading import RLock
from typing import Final, Literal, NamedTuple, Self

from filelock import FileLock, Timeout
from pydantic import AwareDatetime, Field, ValidationError

from langcbm.concepts.schema import Annotation, ConceptValue
from langcbm.errors import UnavailableError
from langcbm.files import sync_directory
from langcbm.serialization import StrictModel

CONCEPT_FIELD_PREFIX: Final = "concept."
DIAGNOSIS_FIELD: Final = "diagnosis"
UNASSESSABLE_FIELD: Final = "unassessable"
OOD_OVERRIDE_FIELD: Final = "vouched"
PATIENT_FIELD: Final = "patient"
ASSESSMENT_FIELDS: Final = frozenset({DIAGNOSIS_FIELD, UNASSESSABLE_FIELD})

_LOCK_TIMEOUT_SECONDS = 10

FieldValue = ConceptValue | bool | None
CorrectionAction = Literal["set", "accept", "undo"]


class CaseKey(NamedTuple):
    """Includes the hash, so that another image with the same path is another case."""

    path: str
    sha256: str


class FieldChange(StrictModel):
    field: str
    """`concept.<group>`, `diagnosis`, `unassessable`, `vouched` or `patient`."""
    old: FieldValue = None
    """The previous value, from a reviewer or from the model."""
    new: FieldValue
    """The reviewer's value. If equal to `old` it is a confirmation, and None is a withdrawal."""


class CorrectionEntry(StrictModel):
    format_version: Literal[1] = 1
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    when: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    who: str
    path: str
    sha256: str
    model_version: str
    foreign: bool = False
    action: CorrectionAction = "set"
    """`accept` sets the values that the VLM proposed when it was run again."""
    undoes: str | None = None
    changes: tuple[FieldChange, ...]

    @property
    def key(self) -> CaseKey:
        return CaseKey(self.path, self.sha256)


@dataclass(frozen=True)
class ReviewState:
    """The current reviewer values of one case, and the entry that set each, by field."""

    values: Mapping[str, FieldValue] = field(default_factory=dict)
    source_entries: Mapping[str, CorrectionEntry] = field(default_factory=dict)

    @classmethod
    def from_history(cls, history: Sequence[CorrectionEntry]) -> Self:
        entries = get_active_entries(history)
        values: dict[str, FieldValue] = {}
        source_entries: dict[str, CorrectionEntry] = {}
        for entry in entries:
            for change in entry.changes:
                values[change.field], source_entries[change.field] = change.new, entry
        fields = [name for name, value in values.items() if value is not None]
        # An undo can restore one assessment after another reviewer set the other. Keep the later.
        if ASSESSMENT_FIELDS.issubset(fields):
            assessments = (DIAGNOSIS_FIELD, UNASSESSABLE_FIELD)
            fields.remove(min(assessments, key=lambda name: entries.index(source_entries[name])))
        return cls(
            {name: values[name] for name in fields}, {name: source_entries[name] for name in fields}
        )

    @property
    def concepts(self) -> Annotation:
        return {
            name.removeprefix(CONCEPT_FIELD_PREFIX): value
            for name, value in self.values.items()
            if name.startswith(CONCEPT_FIELD_PREFIX) and isinstance(value, str | tuple)
        }

    @property
    def diagnosis(self) -> str | None:
        return self._get_text(DIAGNOSIS_FIELD)

    @property
    def patient(self) -> str | None:
        return self._get_text(PATIENT_FIELD)

    @property
    def ood_override(self) -> bool:
        return self.values.get(OOD_OVERRIDE_FIELD) is True

    @property
    def is_unassessable(self) -> bool:
        return self.values.get(UNASSESSABLE_FIELD) is True

    @property
    def finished_by(self) -> str | None:
        source = self.source_entries.get(DIAGNOSIS_FIELD) or self.source_entries.get(
            UNASSESSABLE_FIELD
        )
        return source.who if source else None

    @property
    def progress(self) -> Literal["", "started", "finished", "unassessable"]:
        if self.is_unassessable:
            return "unassessable"
        if self.diagnosis:
            return "finished"
        return "started" if self.values else ""

    @property
    def reviewers(self) -> list[str]:
        return sorted({entry.who for entry in self.source_entries.values()})

    @property
    def updated_at(self) -> datetime | None:
        return max((entry.when for entry in self.source_entries.values()), default=None)

    def _get_text(self, name: str) -> str | None:
        value = self.values.get(name)
        return value if isinstance(value, str) else None


def get_active_entries(history: Sequence[CorrectionEntry]) -> list[CorrectionEntry]:
    """Return the entries that are neither an undo nor undone."""
    undone_ids = {entry.undoes for entry in history}
    return [entry for entry in history if entry.action != "undo" and entry.id not in undone_ids]


def get_corrections_path(results: Path) -> Path:
    return results.with_name(f"{results.name}.corrections.jsonl")


class CorrectionLog:
    """The entries of one results file, by case. Reading creates no file.

    Attributes:
        entries: In file order. If the file is replaced, so is this list.
        truncated_line_numbers: The lines that were skipped because they are incomplete.
    """

    def __init__(self, results: Path) -> None:
        self.path = get_corrections_path(results)
        self._thread_lock = RLock()
        self._file_lock = FileLock(
            self.path.with_name(f".{self.path.name}.lock"), _LOCK_TIMEOUT_SECONDS
        )
        self._reset()
        self.refresh()

    def get_history(self, key: CaseKey) -> tuple[CorrectionEntry, ...]:
        return self._histories.get(key, ())

    def get_review_state(self, key: CaseKey) -> ReviewState:
        return self._review_states.get(key) or ReviewState()

    def get_review_states(self) -> dict[CaseKey, ReviewState]:
        """Return the state of each case that has at least one reviewer value."""
        with self._thread_lock:
            return dict(self._review_states)

    def refresh(self) -> None:
        """Read the lines that any process has appended since the last call."""
        with self._thread_lock:
            try:
                file = self.path.open("rb")
            except FileNotFoundError:
                if self._offset:
                    self._reset()
                return
            with file:
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:  # it was replaced
                    self._reset()
                    file.seek(0)
                for line in file:
                    self._consume_line(line)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other threads and processes from appending, and refresh the entries.

        Raises:
            UnavailableError: if the file cannot be locked or written.
        """
        try:
            with self._thread_lock, self._file_lock:
                self.refresh()
                yield
        except OSError as error:
            cause = "another program holds it" if isinstance(error, Timeout) else error.strerror
            raise UnavailableError(f"Cannot write {self.path.name}: {cause}.") from error

    def append(self, entry: CorrectionEntry) -> None:
        """Append `entry`, and return only after it is durable."""
        with self.acquire_lock():
            with self.path.open("a+b") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(size - 1, 0))
                # A kill may have left a partial line, which must not be joined to this one.
                separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
                file.write(separator + entry.model_dump_json().encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            if not size:
                sync_directory(self.path.parent)
            self.refresh()

    def _reset(self) -> None:
        self.entries: list[CorrectionEntry] = []
        self._histories: dict[CaseKey, tuple[CorrectionEntry, ...]] = {}
        self._review_states: dict[CaseKey, ReviewState] = {}
        self._offset, self._last_line, self._line_count = 0, b"", 0
        self.truncated_line_numbers: list[int] = []

    def _consume_line(self, line: bytes) -> None:
        entry, is_terminated = self._parse_line(line), line.endswith(b"\n")
        if entry is None and not is_terminated:
            return  # its writer may not have finished
        if entry:
            key = entry.key
            history = self._histories[key] = (*self.get_history(key), entry)
            self._review_states[key] = ReviewState.from_history(history)
            if not self._review_states[key].values:
                del self._review_states[key]
            self.entries.append(entry)
        elif line.strip():
            self.truncated_line_numbers.append(self._line_count + 1)
        self._offset += len(line)
        self._line_count += is_terminated
        # A blank line is stored with the preceding one, since alone it would match in any file.
        self._last_line = line if line.strip() else self._last_line + line

    def _parse_line(self, line: bytes) -> CorrectionEntry | None:
        """Return None for incomplete JSON. Valid JSON that is not an entry raises an error."""
        try:
            return CorrectionEntry.model_validate_json(line)
        except ValidationError:
            try:
                content = json.loads(line)
            except (ValueError, RecursionError):
                return None
        return CorrectionEntry.parse(content, f"{self.path} line {self._line_count + 1}")
