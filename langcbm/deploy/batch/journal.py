"""The journal of an unfinished job: a SQLite database to which each prediction is committed."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Literal, NamedTuple

from langcbm.deploy.batch.job import ModelProvenance
from langcbm.images.source import hash_source
from langcbm.prediction import Prediction, ReasonCode
from langcbm.serialization import StrictModel
from langcbm.vlm.settings import InferenceConfig

JOURNAL_SYNC_INTERVAL_SECONDS = 5.0
"""A kill loses no recorded prediction. A power cut loses about this much work."""

RETRYABLE_CODES: tuple[ReasonCode, ...] = ("out_of_memory", "vlm_rejected")
"""Failures that depend on the machine or the server. Every run tries such an image again."""

_PREDICTION_FIELDS = [field.name for field in fields(Prediction)]
# Exclusive locking needs no shared memory, which network file systems do not support.
_SETUP_SQL = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS header (id INTEGER PRIMARY KEY, content TEXT);
CREATE TABLE IF NOT EXISTS entries (
    name BLOB PRIMARY KEY, sha256 TEXT, attempt REAL, seconds REAL, rescored INT, prediction TEXT
);
CREATE TABLE IF NOT EXISTS inference (config TEXT UNIQUE);
"""
_UPSERT_ENTRY_SQL = """
REPLACE INTO entries VALUES (
    ?1, ?2, ?3, ?4,
    EXISTS (SELECT 1 FROM entries WHERE name = ?1 AND (rescored OR sha256 IS NOT ?2)), ?5
)
"""


class JournalHeader(StrictModel):
    """The input and the model to which the journal's predictions belong."""

    format_version: Literal[1] = 1
    source: Path
    model: ModelProvenance


class JournalEntry(NamedTuple):
    prediction: Prediction
    attempt_start_time: float
    """The Unix time at which the attempt that made the prediction began to score."""
    elapsed_seconds: float
    """From `attempt_start_time` to the prediction."""
    rescored: bool


class Journal:
    """Keyed by the input's name, so that no input can have two entries."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # SQLite would create it as 0644 or less, which no group can write. Its WAL copies the mode.
        path.touch()
        self._database = sqlite3.connect(path, isolation_level=None)
        self._start_times: tuple[float, float] | None = None
        try:
            self._database.executescript(_SETUP_SQL)
        except sqlite3.Error:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def read_header(self) -> JournalHeader | None:
        row = self._database.execute("SELECT content FROM header").fetchone()
        return JournalHeader.parse(json.loads(row[0]), self._path) if row else None

    def write_header(self, header: JournalHeader) -> None:
        self._database.execute("REPLACE INTO header VALUES (1, ?)", [header.model_dump_json()])

    def add_inference_config(self, config: InferenceConfig) -> None:
        """Record that `config` made predictions. A known one is not written again."""
        query = "INSERT OR IGNORE INTO inference VALUES (?)"
        self._database.execute(query, [config.model_dump_json()])

    def list_inference_configs(self) -> list[InferenceConfig]:
        rows = self._database.execute("SELECT config FROM inference ORDER BY rowid")
        return [InferenceConfig.parse(json.loads(config), self._path) for (config,) in rows]

    def append_predictions(self, named_predictions: Iterable[tuple[str, Prediction]]) -> None:
        """Commit each name's prediction as it arrives."""
        self._start_times = self._start_times or (time.time(), time.monotonic())
        (attempt_start_time, start_time), last_sync_seconds = self._start_times, 0.0
        for name, prediction in named_predictions:
            seconds = time.monotonic() - start_time
            content = json.dumps(
                {field: getattr(prediction, field) for field in _PREDICTION_FIELDS}
            )
            entry = os.fsencode(name), prediction.sha256, attempt_start_time, seconds, content
            self._database.execute(_UPSERT_ENTRY_SQL, entry)
            if seconds > last_sync_seconds + JOURNAL_SYNC_INTERVAL_SECONDS:
                self._database.execute("PRAGMA wal_checkpoint")
                last_sync_seconds = seconds

    def is_current(self, name: str, root: Path) -> bool:
        """Whether `name` has an entry, made from the bytes that its file holds now."""
        query = "SELECT sha256 FROM entries WHERE name = ?"
        row = self._database.execute(query, [os.fsencode(name)]).fetchone()
        return row is not None and row[0] == hash_source(root / name)

    def list_retryable(self) -> dict[str, ReasonCode]:
        """Return the reason code of each name whose entry has one of `RETRYABLE_CODES`."""
        query = """
            SELECT name, json_extract(prediction, '$.reason_code') AS code FROM entries
            WHERE code IN (SELECT value FROM json_each(?))
        """
        rows = self._database.execute(query, [json.dumps(RETRYABLE_CODES)])
        return {os.fsdecode(name): code for name, code in rows}

    def iter_readable_names(self) -> Iterator[str]:
        """Yield the names whose files were readable when their entries were made."""
        rows = self._database.execute("SELECT name FROM entries WHERE sha256 IS NOT NULL")
        return (os.fsdecode(name) for (name,) in rows)

    def __getitem__(self, name: str) -> JournalEntry:
        query = "SELECT prediction, attempt, seconds, rescored FROM entries WHERE name = ?"
        content, *metadata = self._database.execute(query, [os.fsencode(name)]).fetchone()
        return JournalEntry(_parse_prediction(content), *metadata)

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM entries").fetchone()[0])


def _parse_prediction(content: str) -> Prediction:
    """Parse a stored prediction, restoring the tuples that JSON holds as lists."""
    content_by_field = json.loads(content)
    content_by_field["unplaced"] = tuple(content_by_field["unplaced"])
    content_by_field["concepts"] = {
        group: value if isinstance(value, str) else tuple(value)
        for group, value in content_by_field["concepts"].items()
    }
    return Prediction(**content_by_field)
