"""The cases that reviewers confirmed, as candidates for training data."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter
from pathlib import Path

from langcbm.concepts.schema import Annotation
from langcbm.review.corrections import CorrectionLog
from langcbm.review.table import ResultsTable


@dataclass(frozen=True)
class ConfirmedCase:
    """The values that reviewers set or confirmed. It holds no unreviewed model output.

    Attributes:
        image_path: The expected location of the file. It is not opened here, so verify `sha256`.
        sha256: The hash of the file that was reviewed.
        path: The `path` cell of the results.
        label: The reviewer's diagnosis, which need not be one of the model's classes.
        concepts: The values that reviewers set or confirmed, in the schema of that time.
        patient: The patient id that a reviewer typed.
        ids: The row's cells from a manifest, by the manifest's column names.
        is_ood: Whether the image is out of distribution, and no reviewer has overridden that.
        reviewers: The authors of the current values, joined by `; `.
        reviewed_at: The time of the latest entry that set a current value.
        model_version: The model version that was displayed at that time.
    """

    image_path: Path
    sha256: str
    path: str
    label: str | None
    concepts: Annotation
    patient: str | None
    ids: Mapping[str, str]
    is_ood: bool
    reviewers: str
    reviewed_at: datetime
    model_version: str


def read_confirmed_cases(results: Path, images: Path | None = None) -> list[ConfirmedCase]:
    """Return each case with a diagnosis or a confirmed group, unless it is marked unassessable.

    That includes cases of earlier results with the same file name. No model is loaded.

    Args:
        results: The results file, with its corrections file beside it.
        images: The image directory, which overrides the one in the run record.

    Raises:
        LangCBMError: if the results, the corrections or the image directory cannot be read.
    """
    table = ResultsTable(results, images)
    rows_by_key = {key: row for row, key in enumerate(table.case_keys)}
    cases = []
    for key, review_state in CorrectionLog(results).get_review_states().items():
        if review_state.is_unassessable or not (review_state.diagnosis or review_state.concepts):
            continue
        row, latest_entry = (
            rows_by_key.get(key),
            max(review_state.source_entries.values(), key=attrgetter("when")),
        )
        is_ood = latest_entry.foreign if row is None else table.is_ood(row)
        cases.append(
            ConfirmedCase(
                image_path=table.get_image_path(key),
                sha256=key.sha256,
                path=key.path,
                label=review_state.diagnosis,
                concepts=review_state.concepts,
                patient=review_state.patient,
                ids={} if row is None else table.get_ids(row),
                is_ood=is_ood and not review_state.ood_override,
                reviewers="; ".join(review_state.reviewers),
                reviewed_at=latest_entry.when,
                model_version=latest_entry.model_version,
            )
        )
    return cases
