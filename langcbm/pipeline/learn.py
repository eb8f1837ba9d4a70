"""`langcbm learn`: importing the confirmed cases of one review into a project's training data.

Each case's patient is resolved, the case is checked for leakage into the held-out splits, and its
outcome is added to a summary.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal, get_args

from langcbm.concepts.schema import Schema
from langcbm.data.confirmed import (
    MISSING_PATIENT_REASON,
    AcceptedAnnotation,
    LeakageFilter,
    StoredCase,
    hash_patient_id,
)
from langcbm.data.examples import Example, read_examples
from langcbm.data.sources import TableSettings, read_data_settings
from langcbm.deploy.clinical.header import read_dicom_identity
from langcbm.errors import LangCBMError, format_list
from langcbm.images.decode import check_image, hash_image
from langcbm.images.source import UnreadableImageError, hash_source, read_file
from langcbm.pipeline import paths
from langcbm.pipeline.case_store import CASES_DIRECTORY, CaseStore
from langcbm.pipeline.project_files import restrict_project_directory
from langcbm.review.confirmed import ConfirmedCase, read_confirmed_cases
from langcbm.review.corrections import CaseKey, CorrectionEntry, CorrectionLog, get_corrections_path
from langcbm.tables.normalization import normalize_column_name
from langcbm.tables.sheet import Sheet, read_sheet

ImportOutcome = Literal[
    "Added", "Updated", "Withdrawn", "Unchanged", "Skipped", "Refused", "Partly used"
]

_MAX_CHECKED_HEADERS = 100

_OOD_REASON = "it is unlike the training images, and nobody vouched for it in the review"
_NO_PATIENT_ID_REASON = (
    f"{MISSING_PATIENT_REASON}. Type it in the review, or give --patients or --dicom-patients"
)


class ImportSummary:
    """The outcome of each case. Cases are listed by their result path, never by patient id."""

    def __init__(self, notices: Sequence[str] = ()) -> None:
        self._notices = notices
        self.has_changes = False
        self._paths: dict[ImportOutcome, dict[str, list[str]]] = {
            outcome: defaultdict(list) for outcome in get_args(ImportOutcome)
        }

    def record_outcome(self, outcome: ImportOutcome, path: str, reason: str = "") -> None:
        self._paths[outcome][reason].append(path)

    def get_paths(self, outcome: ImportOutcome) -> list[str]:
        return [path for paths in self._paths[outcome].values() for path in paths]

    def format_lines(self) -> list[str]:
        lines = list(self._notices)
        for outcome, by_reason in self._paths.items():
            if by_reason or outcome == "Added":
                lines.append(f"{outcome}: {len(self.get_paths(outcome)):,}")
            lines += [
                f"  {format_list(paths)}: {reason}."
                for reason, paths in by_reason.items()
                if reason
            ]
        return [*lines, "Run `dvc repro` to retrain."] if self.has_changes else lines


def import_reviewed_cases(
    results: Path,
    project: Path,
    *,
    images: Path | None = None,
    patients: Path | None = None,
    dicom_patients: bool = False,
) -> ImportSummary:
    """Add, update and withdraw the cases of `results`. Those of other reviews are unchanged.

    Args:
        results: The results file, with its corrections file beside it.
        project: The project directory.
        images: The image directory, which overrides the one in the run record.
        patients: A table of image paths and patient ids.
        dicom_patients: Whether to read patient ids from the DICOM headers.
    """
    examples = _read_source_examples(project)
    leakage_filter = LeakageFilter(examples, Schema.load(project / paths.SCHEMA))
    if dicom_patients:
        _check_dicom_patient_ids(examples, project)
    patient_resolver = _PatientIdResolver(
        _read_patient_column(project), patients, from_dicom=dicom_patients
    )
    confirmed = {CaseKey(c.path, c.sha256): c for c in read_confirmed_cases(results, images)}
    if not get_corrections_path(results).exists():
        raise LangCBMError(
            f"Nobody has reviewed {results}: {get_corrections_path(results).name} is not beside it."
        )
    corrections = CorrectionLog(results)
    summary = ImportSummary(restrict_project_directory(project))

    with CaseStore.open_locked(project) as store:
        importer = _CaseImporter(leakage_filter, patient_resolver, store, summary)
        cases_by_id = {case.id: case for case in store.cases}
        withdrawals = dict(store.withdrawals)
        for key in sorted({*confirmed, *(CaseKey(c.path, c.sha256) for c in store.cases)}):
            if not (history := corrections.get_history(key)):
                continue
            case_id = history[0].id
            previous = cases_by_id.get(case_id)
            if max(previous.entries if previous else 0, withdrawals.get(case_id, 0)) > len(history):
                summary.record_outcome("Unchanged", key.path, "the project has later corrections")
            elif key in confirmed and (
                updated := importer.import_case(confirmed[key], history, previous)
            ):
                cases_by_id[case_id] = updated
            elif previous:
                del cases_by_id[case_id]
                withdrawals[case_id] = len(history)
                if key not in confirmed:
                    summary.record_outcome(
                        "Withdrawn", key.path, "nothing is confirmed of it any more"
                    )
        summary.has_changes = cases_by_id != {case.id: case for case in store.cases}
        store.save(list(cases_by_id.values()), withdrawals)
    return summary


def _read_source_examples(project: Path) -> list[Example]:
    """Read the last output of `prepare`, for speed. Its next run applies the same filter again."""
    if not (project / paths.PARAMS).exists() or not (project / ".dvc").is_dir():
        raise LangCBMError(
            f"{project.resolve()} is not a project. Run this in one, or name it with --project."
        )
    if not (project / paths.EXAMPLES).exists():
        raise LangCBMError(
            "The project's splits are not known yet. "
            "Run `dvc pull` in a fresh clone, or else `dvc repro prepare`."
        )
    examples = read_examples(project / paths.EXAMPLES)
    return [
        example for example in examples if not Path(example.image).is_relative_to(CASES_DIRECTORY)
    ]


def _read_patient_column(project: Path) -> str | None:
    settings = read_data_settings(project / paths.PARAMS)
    return settings.columns.patient if isinstance(settings, TableSettings) else None


def _check_dicom_patient_ids(examples: Sequence[Example], project: Path) -> None:
    """Reject a column of pseudonyms: no PatientID would match it, so leakage would be missed."""
    for example in examples[:: len(examples) // _MAX_CHECKED_HEADERS + 1]:
        dicom_id = _read_dicom_patient_id(project / example.image)
        if (
            dicom_id
            and example.patient
            and hash_patient_id(dicom_id) != hash_patient_id(example.patient)
        ):
            raise LangCBMError(
                f"--dicom-patients cannot be used: in {example.id}, the patient column and the "
                "image's PatientID differ. Give the table's kind of id with --patients."
            )


class _PatientIdResolver:
    """Collects a case's patient id from the review, a table, the manifest and the DICOM header.

    `column` is the name of the patient column in the project's table.
    """

    def __init__(self, column: str | None, table: Path | None, *, from_dicom: bool) -> None:
        self._column_names = [normalize_column_name(column)] if column else []
        self._from_dicom = from_dicom
        self._ids_by_path: dict[PurePosixPath, list[str]] = defaultdict(list)
        if table:
            sheet = read_sheet(table).unescape_formulas()
            image_paths = _get_column(
                sheet, ["path", "image", "file"], "the image, as the results spell it"
            )
            patient_ids = _get_column(
                sheet, [*self._column_names, "patient", "patient_id"], "the patient's id"
            )
            for image_path, patient in zip(image_paths, patient_ids, strict=True):
                self._ids_by_path[_normalize_path(image_path)].append(patient)

    def resolve_patient_hashes(self, case: ConfirmedCase, image: Path) -> set[str]:
        """Return the hashed ids: none if no source has one, and several if sources disagree."""
        patient_ids = [
            case.patient,
            *self._ids_by_path.get(_normalize_path(case.path), []),
            *(
                cell
                for name, cell in case.ids.items()
                if normalize_column_name(name) in self._column_names
            ),
            _read_dicom_patient_id(image) if self._from_dicom else None,
        ]
        return {hash_patient_id(patient) for patient in patient_ids if patient and patient.strip()}


def _read_dicom_patient_id(image: Path) -> str | None:
    identity = read_dicom_identity(image, None)
    return identity.patient_id if identity else None


def _get_column(sheet: Sheet, names: Sequence[str], purpose: str) -> list[str]:
    column_names = {normalize_column_name(header) for header in sheet.columns}
    name = next((name for name in names if name in column_names), names[0])
    return sheet.columns[sheet.find_column(name, purpose)]


def _normalize_path(path: str) -> PurePosixPath:
    return PurePosixPath(path.replace("\\", "/"))


@dataclass(frozen=True)
class _CaseImporter:
    leakage_filter: LeakageFilter
    patient_resolver: _PatientIdResolver
    store: CaseStore
    summary: ImportSummary

    def import_case(
        self,
        confirmed: ConfirmedCase,
        history: Sequence[CorrectionEntry],
        previous: StoredCase | None,
    ) -> StoredCase | None:
        """Store the case's image, and return the case that replaces `previous`, or None."""
        if confirmed.is_ood:
            self.summary.record_outcome(
                "Withdrawn" if previous else "Refused", confirmed.path, _OOD_REASON
            )
            return None
        case = _build_stored_case(confirmed, history)
        stored_path = self.store.get_image_path(case)
        image_path = (
            stored_path if hash_source(stored_path) == case.sha256 else confirmed.image_path
        )
        try:
            content = _read_unchanged(image_path, case.sha256)
            pixel_hash = hash_image(content)
            check_image(content)
        except UnreadableImageError as error:
            self.summary.record_outcome("Refused", case.path, f"the image cannot be used ({error})")
            return previous

        patient_hashes = self.patient_resolver.resolve_patient_hashes(confirmed, image_path)
        if not patient_hashes and previous and previous.patient and not previous.patient_typed:
            patient_hashes = {previous.patient}  # the option that supplied it need not be repeated
        if len(patient_hashes) == 1:
            case = case.model_copy(update={"patient": min(patient_hashes)})
        annotation = self.leakage_filter.filter_annotation(case.label, case.concepts)
        if rejection := self._find_rejection(
            pixel_hash, case.patient, annotation, ids_disagree=len(patient_hashes) > 1
        ):
            self.summary.record_outcome(rejection[0], case.path, rejection[1])
            # `prepare` excludes it too. Keep a stored case: its image may be the only copy, and
            # the cause may be temporary.
            return case if previous else None

        if image_path != stored_path:
            self.store.write_image(case, content)
        outcome: ImportOutcome = (
            "Unchanged" if case == previous else "Updated" if previous else "Added"
        )
        self.summary.record_outcome(outcome, case.path)
        for mismatch in annotation.schema_mismatches:
            self.summary.record_outcome("Partly used", case.path, mismatch)
        return case

    def _find_rejection(
        self,
        pixel_hash: str,
        patient: str | None,
        annotation: AcceptedAnnotation,
        *,
        ids_disagree: bool,
    ) -> tuple[ImportOutcome, str] | None:
        if reason := self.leakage_filter.find_leakage(pixel_hash, patient):
            return "Skipped", reason
        if self.leakage_filter.is_patient_missing(pixel_hash, patient):
            return "Refused", "its patient ids disagree" if ids_disagree else _NO_PATIENT_ID_REASON
        return ("Refused", ". ".join(annotation.schema_mismatches)) if annotation.is_empty else None


def _build_stored_case(confirmed: ConfirmedCase, history: Sequence[CorrectionEntry]) -> StoredCase:
    return StoredCase(
        id=history[0].id,
        entries=len(history),
        path=confirmed.path,
        sha256=confirmed.sha256,
        label=confirmed.label,
        concepts=dict(confirmed.concepts),
        patient=None,
        patient_typed=bool(confirmed.patient),
        who=confirmed.reviewers,
        when=confirmed.reviewed_at,
        model_version=confirmed.model_version,
    )


def _read_unchanged(file: Path, sha256: str) -> bytes:
    content = read_file(file)
    if hash_source(content) != sha256:
        raise UnreadableImageError("the file has changed since it was scored")
    return content
