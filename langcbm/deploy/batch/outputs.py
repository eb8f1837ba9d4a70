"""Writes a complete journal to the job's temporary output files, and builds the run record.

The outputs are the result table and, if requested, DICOM Structured Reports and FHIR resources.
"""

import json
import shutil
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from tqdm import tqdm

from langcbm.deploy.batch.job import (
    DicomSrSummary,
    InputProvenance,
    Job,
    ModelProvenance,
    RunAttempt,
    RunCounts,
    RunRecord,
)
from langcbm.deploy.batch.journal import RETRYABLE_CODES, Journal, JournalEntry
from langcbm.deploy.batch.listing import InputHasher, iter_names_with_ids
from langcbm.deploy.batch.passes import UNSTABLE_FILE_PREDICTION, InputMonitor
from langcbm.deploy.batch.previous_results import FinishedResults
from langcbm.deploy.batch.workspace import get_temporary_fhir_path
from langcbm.deploy.clinical.fhir import build_fhir_resources, get_input_path
from langcbm.deploy.clinical.findings import ModelId
from langcbm.deploy.clinical.header import read_dicom_identity
from langcbm.errors import LangCBMError
from langcbm.files import sync_directory, sync_file
from langcbm.hashing import hash_file
from langcbm.images.source import DecoderError
from langcbm.prediction import Prediction
from langcbm.scoring.inputs import ScoringInputs
from langcbm.scoring.metrics import PredictionFrequencies, find_drift
from langcbm.scoring.model import Model
from langcbm.scoring.results import (
    ColumnTypes,
    ResultCell,
    build_result_row,
    disambiguate_id_columns,
    escape_path,
    get_column_types,
    get_table_writer,
    list_result_columns,
)


def write_temporary_outputs(
    job: Job, model: Model, monitor: InputMonitor, journal: Journal, temporary_path: Path
) -> tuple[RunRecord, dict[str, str]]:
    """Return the run record, and by path the reason of each retryable failure.

    Rows follow the order of the inputs, in whatever order they were scored. An update takes the
    rows that it keeps from the finished results, and the others from the journal.
    """
    start_time, previous_results = time.monotonic(), monitor.previous_results
    inputs, kept_paths = (
        previous_results.merge_inputs(monitor.inputs)
        if previous_results
        else (monitor.inputs, set())
    )
    statistics, input_hasher = (
        RunStatistics(previous_results.record if previous_results else None),
        InputHasher(inputs),
    )

    def iter_rows() -> Iterator[list[ResultCell]]:
        for name, ids in iter_names_with_ids(inputs):
            path = escape_path(name)
            if previous_results and path in kept_paths:
                prediction = previous_results.restore_prediction(name)
                statistics.add_previous_prediction(path, prediction)
                cells = previous_results.get_cells(name)
                cells["reason_code"] = prediction.reason_code
                cells |= {"model_version": model.version, "model_hash": model.content_hash}
            else:
                entry = journal[name]
                prediction = entry.prediction
                if previous_results and name in previous_results:
                    previous_sha256 = previous_results.restore_prediction(name).sha256
                    entry = entry._replace(rescored=previous_sha256 != prediction.sha256)
                statistics.add_entry(path, entry)
                cells = build_result_row(
                    path, prediction, model.schema, model.version, model.content_hash
                )
            input_hasher.add_input(name, ids, prediction.sha256)
            yield [*cells.values(), *ids]

    column_types: ColumnTypes = get_column_types(list_result_columns(model.schema))
    id_column_names = disambiguate_id_columns(inputs.id_columns, column_types)
    get_table_writer(job.output_path)(
        temporary_path, column_types | dict.fromkeys(id_column_names, str), iter_rows()
    )
    sync_file(temporary_path)
    exporter = ClinicalExporter(model, inputs, journal, previous_results, kept_paths)
    reports = exporter.write_reports(job.dicom_sr) if job.dicom_sr else None
    if job.fhir:
        exporter.write_fhir(get_temporary_fhir_path(job.fhir, job.output_path))
    if previous_results and (archive := previous_results.archive_if_superseded(kept_paths)):
        print(f"The results of files that have changed are kept in {archive}.", file=sys.stderr)
    kept_configs = previous_results.record.inference if previous_results and kept_paths else ()
    record = RunRecord(
        results=job.output_path,
        results_sha256=hash_file(temporary_path),
        dicom_sr=reports,
        fhir=job.fhir,
        input=InputProvenance(
            source=job.source.resolve(),
            root=inputs.root.resolve(),
            id_columns=dict(zip(id_column_names, inputs.id_columns, strict=True)),
            content_hash=str(input_hasher),
        ),
        model=ModelProvenance.from_model(job.model, model),
        inference=tuple(dict.fromkeys([*kept_configs, *journal.list_inference_configs()])),
        counts=statistics.build_counts(len(inputs.names), inputs.skipped_count),
        attempts=statistics.list_attempts(),
        writing_seconds=round(time.monotonic() - start_time, 3),
        finished=datetime.now(UTC),
        frequencies=statistics.frequencies,
        drift=find_drift(statistics.frequencies, model.validated_readout.frequencies),
    )
    return record, statistics.retryable_failures


class RunStatistics:
    """Accumulates rows for the run record. `previous` is the record being updated, if any."""

    def __init__(self, previous: RunRecord | None) -> None:
        self.frequencies = PredictionFrequencies()
        self.retryable_failures: dict[str, str] = {}
        rescored_count = previous.counts.rescored if previous else 0
        self._counts = Counter(scored=0, review=0, failed=0, foreign=0, rescored=rescored_count)
        self._attempts: dict[float, tuple[int, float]] = {}
        self._previous_attempts = previous.attempts if previous else []
        self._kept_count = 0

    def add_entry(self, path: str, entry: JournalEntry) -> None:
        self._count_prediction(path, entry.prediction)
        self._counts["rescored"] += entry.rescored
        row_count, seconds = self._attempts.get(entry.attempt_start_time, (0, 0.0))
        self._attempts[entry.attempt_start_time] = (
            row_count + 1,
            max(seconds, entry.elapsed_seconds),
        )

    def add_previous_prediction(self, path: str, prediction: Prediction) -> None:
        """Count a row of the previous results."""
        self._count_prediction(path, prediction)
        self._kept_count += 1

    def build_counts(self, input_count: int, skipped_count: int) -> RunCounts:
        return RunCounts(inputs=input_count, skipped=skipped_count, **self._counts)

    def list_attempts(self) -> list[RunAttempt]:
        return self._list_previous_attempts() + [
            RunAttempt(
                started=datetime.fromtimestamp(start_time, UTC),
                seconds=round(seconds, 3),
                rows=row_count,
            )
            for start_time, (row_count, seconds) in sorted(self._attempts.items())
        ]

    def _count_prediction(self, path: str, prediction: Prediction) -> None:
        self.frequencies.add_prediction(prediction)
        self._counts[prediction.status] += 1
        self._counts["foreign"] += prediction.foreign
        if prediction.reason_code in RETRYABLE_CODES:
            self.retryable_failures[path] = prediction.reason

    def _list_previous_attempts(self) -> list[RunAttempt]:
        """If rows were replaced, merge the attempts: the results do not record which made each."""
        attempts = self._previous_attempts
        if not attempts or sum(attempt.rows for attempt in attempts) == self._kept_count:
            return attempts
        seconds = round(sum(attempt.seconds for attempt in attempts), 3)
        merged = RunAttempt(started=attempts[0].started, seconds=seconds, rows=self._kept_count)
        return [merged] if merged.rows else []


@dataclass(frozen=True)
class ClinicalExporter:
    """Exports the journal's rows. The exports of `kept_paths` are left unchanged."""

    model: Model
    inputs: ScoringInputs
    journal: Journal
    previous_results: FinishedResults | None
    kept_paths: Collection[str]

    def write_reports(self, directory: Path) -> DicomSrSummary:
        """A damaged header is listed in the summary, so that it does not block other results."""
        # The base install has no highdicom.
        from langcbm.deploy.clinical.structured_report import (
            find_superseded_reports,
            write_structured_report,
        )

        previous_results, schema, model_id = (
            self.previous_results,
            self.model.schema,
            self._model_id,
        )
        previous_summary = previous_results.record.dicom_sr if previous_results else None
        written_count = previous_summary.written if previous_summary else 0
        problems = dict.fromkeys(previous_summary.problems if previous_summary else ())
        for name, _, prediction in self._iter_predictions("Writing reports"):
            if prediction == UNSTABLE_FILE_PREDICTION:
                continue  # a PACS would keep this report beside the final one
            source = self.inputs.root / name
            if (header := read_dicom_identity(source, prediction.sha256)) is None:
                continue
            superseded = []
            if previous_results and name in previous_results:
                previous = previous_results.restore_prediction(name)
                superseded = find_superseded_reports(header, previous, schema, model_id, directory)
            try:
                path = write_structured_report(header, prediction, schema, model_id, directory)
            except DecoderError:
                problem = f"The DICOM header of {source} is too damaged to make a report from."
                problems[escape_path(problem)] = None
                continue
            written_count += path is not None and not superseded
            self._archive_reports([report for report in superseded if report != path])
        sync_directory(directory)
        return DicomSrSummary(folder=directory, written=written_count, problems=list(problems))

    def write_fhir(self, temporary_path: Path) -> None:
        with temporary_path.open("wb") as file:
            file.writelines(self._read_kept_resources())
            for name, cells, prediction in self._iter_predictions("Writing FHIR"):
                ids = dict(zip(self.inputs.id_columns, cells, strict=True))
                header = read_dicom_identity(self.inputs.root / name, prediction.sha256)
                for resource in build_fhir_resources(
                    header, name, ids, prediction, self.model.schema, self._model_id
                ):
                    file.write(json.dumps(resource).encode() + b"\n")
        sync_file(temporary_path)

    @property
    def _model_id(self) -> ModelId:
        return ModelId(self.model.version, self.model.content_hash)

    def _iter_predictions(
        self, progress_label: str
    ) -> Iterator[tuple[str, tuple[str, ...], Prediction]]:
        total = len(self.inputs.names)
        for name, ids in tqdm(
            iter_names_with_ids(self.inputs), progress_label, total, unit="image", disable=None
        ):
            if escape_path(name) not in self.kept_paths:
                yield name, ids, self.journal[name].prediction

    def _archive_reports(self, reports: list[Path]) -> None:
        """Otherwise the directory would hold two results for one DICOM instance."""
        for report in reports:
            assert self.previous_results
            self.previous_results.archive_directory.mkdir(parents=True, exist_ok=True)
            shutil.move(report, self.previous_results.archive_directory / report.name)

    def _read_kept_resources(self) -> Iterator[bytes]:
        """Yield the lines of the previous FHIR file, if it exists, except for replaced rows."""
        previous_results = self.previous_results
        if not (
            previous_results
            and previous_results.record.fhir
            and previous_results.record.fhir.exists()
        ):
            return
        with previous_results.record.fhir.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    path = get_input_path(json.loads(line))
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    raise LangCBMError(
                        f"{previous_results.record.fhir} line {line_number} is not a FHIR "
                        f"resource: {error!r}. Repair the file or move it away."
                    ) from error
                if path in self.kept_paths or path not in previous_results:
                    yield line.rstrip() + b"\n"
