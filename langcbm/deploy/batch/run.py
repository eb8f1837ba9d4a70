"""Runs a batch job: starts it, resumes it, or updates its finished results.

A journal or results at the output path are reused only if they have the same model and inputs.
"""

import errno
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from langcbm.deploy.batch.job import DiskError, Job, ModelProvenance, RunRecord, get_run_record_path
from langcbm.deploy.batch.journal import Journal, JournalHeader
from langcbm.deploy.batch.listing import (
    check_source_available,
    find_missing_rows,
    hash_inputs,
)
from langcbm.deploy.batch.outputs import write_temporary_outputs
from langcbm.deploy.batch.passes import InputMonitor, JobScorer
from langcbm.deploy.batch.previous_results import FinishedResults
from langcbm.deploy.batch.workspace import JobWorkspace, require_absent
from langcbm.deploy.clinical.header import InputChangedError
from langcbm.errors import LangCBMError, UnavailableError, format_list, require_extra
from langcbm.loading import load_model
from langcbm.scoring.inputs import ScoringInputs
from langcbm.scoring.model import Model
from langcbm.scoring.results import escape_path, get_table_writer

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class JobResult:
    """The outcome of `run_job`.

    Attributes:
        retryable_failures: By path, the reason of each failure that the next run tries again.
        unstable_names: The inputs that were still being written when the job ended.
    """

    record: RunRecord
    was_up_to_date: bool = False
    retryable_failures: Mapping[str, str] = field(default_factory=dict)
    unstable_names: Sequence[str] = ()

    def __str__(self) -> str:
        opening = "Nothing to do. An earlier run wrote" if self.was_up_to_date else "Wrote"
        return f"{opening} {self.record}"


def run_job(job: Job) -> JobResult:
    """Write one row for each input, and the run record. After any error, run the same job again.

    If the job has finished before, only new, changed and retryable inputs are scored.

    Raises:
        UnavailableError, DiskError: if the job was interrupted.
        LangCBMError: for an invalid argument, or if the output belongs to another job.
    """
    job = _validate_job(job)
    workspace = JobWorkspace(job.output_path)
    with _translate_disk_errors(workspace), workspace.acquire_lock():
        workspace.commit_outputs()
        record = workspace.read_run_record()
        result = _update_job(job, workspace, record) if record else _start_job(job, workspace)
        workspace.remove_directory()
        return result


def _validate_job(job: Job) -> Job:
    """Validate `job` and make its paths absolute, for later runs and for a cluster's workers."""
    output_path, fhir = job.output_path.resolve(), job.fhir and job.fhir.resolve()
    get_table_writer(output_path)
    if job.dicom_sr:  # fail before scoring, not after it
        with require_extra("dicom-sr", "Writing Structured Reports"):
            import highdicom  # noqa: F401
    if fhir in (output_path, get_run_record_path(output_path)):
        raise LangCBMError(f"The FHIR resources need a file of their own, not {job.fhir}.")
    model = job.model if job.model.startswith("models:") else str(Path(job.model).absolute())
    dicom_sr = job.dicom_sr and job.dicom_sr.resolve()
    for path in (job.source.resolve(), model, output_path, fhir, dicom_sr):
        if (escaped_path := escape_path(str(path))) != str(path):
            raise LangCBMError(
                f"{escaped_path} is not UTF-8, so no run record can name it. Rename it."
            )
    return replace(job, model=model, output_path=output_path, fhir=fhir, dicom_sr=dicom_sr)


def _start_job(job: Job, workspace: JobWorkspace) -> JobResult:
    """Start or resume a job that has no results yet."""
    stored_header, row_count = _read_journal_state(workspace)
    if stored_header and row_count and stored_header.source == job.source.resolve():
        check_source_available(stored_header.source)
    model = _load_pinned_model(job, stored_header.model if stored_header else None, workspace)
    monitor = InputMonitor(job)
    if stored_header and row_count:
        _check_resume_compatible(_build_header(job, model), stored_header, workspace)
    if job.fhir:
        require_absent(job.fhir)
    return _complete_job(job, model, workspace, monitor)


def _update_job(job: Job, workspace: JobWorkspace, record: RunRecord) -> JobResult:
    """Bring finished results up to date. Their DICOM and FHIR outputs are updated with them."""
    if record.input.source == job.source.resolve():
        check_source_available(record.input.source)
    # A copy of the results must not update the original's outputs.
    if record.results == job.output_path:
        report_directory = record.dicom_sr.folder if record.dicom_sr else None
        job = replace(job, dicom_sr=job.dicom_sr or report_directory, fhir=job.fhir or record.fhir)
    model = _load_pinned_model(
        job, record.model if workspace.directory.exists() else None, workspace
    )
    previous_results = FinishedResults(job.output_path, record, model.schema)
    monitor = InputMonitor(job, previous_results)
    header = _build_header(job, model)
    _check_update_compatible(job, header.model, monitor.inputs, previous_results)
    if not monitor.changed_names and not previous_results.has_obsolete_rows(monitor.inputs):
        with suppress(OSError):  # only its owner may set a file's mtime
            os.utime(workspace.run_record_path, (monitor.listed_at, monitor.listed_at))
        return JobResult(record, was_up_to_date=True)
    stored_header, row_count = _read_journal_state(workspace)
    if stored_header and row_count:
        _check_resume_compatible(header, stored_header, workspace)
    return _complete_job(_validate_job(job), model, workspace, monitor)


def _read_journal_state(workspace: JobWorkspace) -> tuple[JournalHeader | None, int]:
    """Return the journal's header and its entry count."""
    if not workspace.journal_path.exists():
        return None, 0
    with closing(Journal(workspace.journal_path)) as journal:
        return journal.read_header(), len(journal)


def _load_pinned_model(
    job: Job, pinned_model: ModelProvenance | None, workspace: JobWorkspace
) -> Model:
    """Load the version that the job started with, even if the requested alias has moved since."""
    if pinned_model is None or pinned_model.asked != job.model:
        return load_model(job.model, job.server)
    try:
        return load_model(pinned_model.pinned, job.server)
    except UnavailableError:
        raise
    except LangCBMError as error:
        raise LangCBMError(
            f"The job began with {pinned_model.pinned}, which does not load. {error} "
            f"To start again with another model, delete {workspace.directory}."
        ) from error


def _check_resume_compatible(
    header: JournalHeader, stored_header: JournalHeader, workspace: JobWorkspace
) -> None:
    if not header.model.is_equivalent(stored_header.model):
        difference = f"with {stored_header.model}, not {header.model}"
    elif header.source != stored_header.source:
        difference = f"on {stored_header.source}, not {header.source}"
    else:
        return
    raise LangCBMError(
        f"{workspace.results_path} belongs to an unfinished job {difference}. "
        f"Choose another name, or delete {workspace.directory} to abandon that job."
    )


def _check_update_compatible(
    job: Job, model: ModelProvenance, inputs: ScoringInputs, previous_results: FinishedResults
) -> None:
    """A directory may gain, change and lose files, and a manifest may gain rows."""
    record, advice = previous_results.record, "Move it, or choose another name."
    report_directory = record.dicom_sr and record.dicom_sr.folder
    other_inputs = f"for other inputs than those now in {job.source}"
    if not model.is_equivalent(record.model):
        difference = f"of {record.model}, not {model}"
        if model.pinned != record.model.pinned:
            advice += f" To add late files to it, give --model {record.model.pinned}."
    elif job.dicom_sr not in (None, report_directory) or job.fhir not in (None, record.fhir):
        difference = "of a job that had no such DICOM or FHIR output"
    elif list(record.input.id_columns.values()) != inputs.id_columns or (
        job.source.resolve() != record.input.source
        and hash_inputs(inputs) != record.input.content_hash
    ):
        difference = other_inputs
    elif inputs.is_manifest and (
        paths := find_missing_rows(previous_results.iter_completed_rows(), inputs)
    ):
        difference = (
            f"{other_inputs}, which has lost or changed the rows of {format_list(paths, 3)}"
        )
    else:
        return
    raise LangCBMError(f"{job.output_path} exists already, with the results {difference}. {advice}")


def _build_header(job: Job, model: Model) -> JournalHeader:
    return JournalHeader(
        source=job.source.resolve(), model=ModelProvenance.from_model(job.model, model)
    )


def _complete_job(
    job: Job, model: Model, workspace: JobWorkspace, monitor: InputMonitor
) -> JobResult:
    for directory in filter(None, (job.fhir and job.fhir.parent, job.dicom_sr)):
        directory.mkdir(parents=True, exist_ok=True)
    workspace.create_directory()
    with _open_journal(workspace) as journal:
        journal.write_header(_build_header(job, model))
        scorer = JobScorer(job, model, workspace, journal, monitor)
        scorer.score_until_stable()
        try:
            record, retryable_failures = write_temporary_outputs(
                job, model, monitor, journal, workspace.temporary_results_path
            )
        except InputChangedError as error:  # DICOM and FHIR outputs read the inputs again
            scorer.mount_monitor.check_directories()
            raise UnavailableError(str(error)) from error
    workspace.write_commit_marker(record, monitor.listed_at)
    workspace.commit_outputs()
    return JobResult(
        record, retryable_failures=retryable_failures, unstable_names=monitor.unstable_names
    )


@contextmanager
def _open_journal(workspace: JobWorkspace) -> Iterator[Journal]:
    """Open the journal. On a `LangCBMError` before the first entry, remove the workspace."""
    with closing(Journal(workspace.journal_path)) as journal:
        try:
            yield journal
        except LangCBMError:
            if not len(journal) and not workspace.crash_marker.exists():
                journal.close()
                workspace.remove_directory()
            raise


@contextmanager
def _translate_disk_errors(workspace: JobWorkspace) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if isinstance(error, OSError) and error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise DiskError(
            f"Cannot write the outputs of {workspace.results_path}: {error}."
        ) from error
    except sqlite3.DatabaseError as error:
        raise LangCBMError(
            f"{workspace.journal_path} is damaged: {error}. "
            f"Delete {workspace.directory} to start again."
        ) from error
