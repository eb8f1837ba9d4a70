"""A batch job's arguments, its retryable errors, and its run record.

The run record, `<results>.run.json`, states what was scored, by which model, and the outcome. Its
field names are stored keys.
"""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from langcbm.errors import LangCBMError, UnavailableError, format_list
from langcbm.scoring.metrics import Drift, PredictionFrequencies
from langcbm.scoring.model import Model
from langcbm.serialization import StrictModel
from langcbm.vlm.outputs import ReadoutName
from langcbm.vlm.settings import InferenceConfig, VlmServerSettings


@dataclass(frozen=True)
class Job:
    """The arguments of `langcbm score`."""

    source: Path
    model: str
    output_path: Path
    image_column: str | None = None
    server: VlmServerSettings | None = None
    cluster: str | None = None
    dicom_sr: Path | None = None
    fhir: Path | None = None


class ClusterUnavailableError(UnavailableError):
    """The scheduler is down, no worker stays alive, or one cannot reach the inputs."""


class DiskError(LangCBMError):
    """The output's disk is full or failing."""


class ModelProvenance(StrictModel):
    asked: str
    """The requested model: the URI or the absolute directory that the command named."""
    pinned: str
    """`asked` with its alias or symlink resolved, so that it loads exactly this version."""
    version: str
    content_hash: str
    readout: ReadoutName

    @classmethod
    def from_model(cls, requested_uri: str, model: Model) -> Self:
        is_registered = requested_uri.startswith("models:")
        return cls(
            asked=requested_uri,
            pinned=f"models:/{model.version}" if is_registered else str(model.bundle.directory),
            version=model.version,
            content_hash=model.bundle.manifest.content_hash,
            readout=model.readout_name,
        )

    def is_equivalent(self, other: Self) -> bool:
        return (self.content_hash, self.readout) == (other.content_hash, other.readout)

    def __str__(self) -> str:
        return f"model {self.version} ({self.content_hash[:12]}, {self.readout})"


class InputProvenance(StrictModel):
    source: Path
    root: Path
    """The directory to which the column `path` is relative."""
    id_columns: dict[str, str]
    """A manifest's other columns, by their names in the results."""
    content_hash: str
    """The hash of every input's path, ids and file content."""


class RunCounts(StrictModel):
    """`inputs` is the sum of `scored`, `review` and `failed`."""

    inputs: int
    scored: int
    review: int
    failed: int
    skipped: int
    foreign: int
    rescored: int
    """Files that changed after they were scored, and were scored again."""


class RunAttempt(StrictModel):
    """One run of the command. The attempts' rows add up to the inputs."""

    started: datetime
    seconds: float
    rows: int


class DicomSrSummary(StrictModel):
    """The DICOM Structured Reports."""

    folder: Path
    written: int
    problems: list[str]
    """The reason for each report that could not be written."""


class RunRecord(StrictModel):
    format_version: Literal[1] = 1
    results: Path
    results_sha256: str
    dicom_sr: DicomSrSummary | None
    fhir: Path | None
    input: InputProvenance
    model: ModelProvenance
    inference: tuple[InferenceConfig, ...] = ()
    """Each distinct configuration that scored, over all attempts and workers, oldest first.

    An attempt by a release that did not record its configuration contributes none.
    """
    counts: RunCounts
    attempts: list[RunAttempt]
    writing_seconds: float
    finished: datetime
    frequencies: PredictionFrequencies
    drift: list[Drift]

    def __str__(self) -> str:
        counts = self.counts
        text = (
            f"{self.results} with model {self.model.version}: {counts.scored} scored, "
            f"{counts.review} for review, {counts.failed} failed."
        )
        if counts.foreign:
            text += f" {counts.foreign} of those for review are foreign, and have no label."
        if counts.skipped:
            text += f" Skipped {counts.skipped} files that are not images."
        if self.dicom_sr:
            text += f"\n{self.dicom_sr.written} reports are in {self.dicom_sr.folder}."
            if problems := self.dicom_sr.problems:
                text += f" {len(problems)} could not be made; the run record says why."
        if self.drift:
            shifts = (
                f"{drift.name} ({drift.expected:.0%} to {drift.found:.0%})" for drift in self.drift
            )
            text += f"\nDrift from the validation data: {format_list(shifts, 5)}."
        return text


def get_run_record_path(results_path: Path) -> Path:
    return results_path.with_name(f"{results_path.name}.run.json")
