"""`langcbm export`: writing the results, with the reviewers' corrections, as a new table."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from langcbm.deploy.batch.job import get_run_record_path
from langcbm.errors import LangCBMError
from langcbm.files import atomic_write
from langcbm.review.cases import ReviewCase, ReviewSession
from langcbm.review.corrections import get_corrections_path
from langcbm.scoring.results import (
    ColumnTypes,
    ResultCell,
    build_result_row,
    disambiguate_id_columns,
    format_concept_value,
    get_column_types,
    get_table_writer,
    is_numeric_column,
    list_result_columns,
    parse_probability,
)

_REVIEW_COLUMNS = (
    "review.progress",
    "review.diagnosis",
    "review.original_label",
    "review.corrected",
    "review.confirmed",
    "review.vouched",
    "review.patient",
    "review.by",
    "review.when",
)


def check_export_path(results: Path, output_path: Path, *, overwrite: bool) -> None:
    """Raise LangCBMError if `output_path` has no table format, or must not be overwritten."""
    get_table_writer(output_path)
    protected_paths = (results, get_run_record_path(results), get_corrections_path(results))
    if output_path.resolve() in {path.resolve() for path in protected_paths} or (
        output_path.exists()
        and any(path.exists() and output_path.samefile(path) for path in protected_paths)
    ):
        raise LangCBMError(
            f"{output_path} is one of the originals, which never change. Choose another name."
        )
    if output_path.exists() and not overwrite:
        raise LangCBMError(
            f"{output_path} exists already. Choose another name, or give --overwrite."
        )


def export_results(session: ReviewSession, output_path: Path) -> int:
    """Write `output_path` atomically, and return the number of reviewed rows."""
    session.corrections.refresh()
    reviewed_rows = {
        row
        for key in session.corrections.get_review_states()
        for row in session.rows_by_key.get(key, ())
        if session.table.statuses[row] != "failed"
    }
    result_columns = list_result_columns(session.schema)
    id_columns = disambiguate_id_columns(
        session.table.id_column_names, [*result_columns, *_REVIEW_COLUMNS]
    )
    column_types: ColumnTypes = get_column_types(result_columns)
    column_types |= dict.fromkeys([*id_columns, *_REVIEW_COLUMNS], str)
    with atomic_write(output_path) as temporary_path:
        get_table_writer(output_path)(
            temporary_path, column_types, _iter_rows(session, result_columns, reviewed_rows)
        )
    return len(reviewed_rows)


def _iter_rows(
    session: ReviewSession, result_columns: list[str], reviewed_rows: set[int]
) -> Iterator[tuple[ResultCell, ...]]:
    table = session.table
    parse_number = lru_cache(None)(parse_probability)
    empty_review_cells = ("",) * len(_REVIEW_COLUMNS)
    # Version 1 of the results lacks these two columns, and only its run record has the hash.
    recorded_hash = table.record.model.content_hash if table.record else ""
    completed_columns: dict[str, Iterator[ResultCell]] = {
        "reason_code": map(table.get_reason_code, range(len(table))),
        "model_hash": (cell or recorded_hash for cell in table.iter_column("model_hash")),
    }
    columns: list[Iterator[ResultCell]] = [
        *(
            completed_columns.get(name)
            or (
                map(parse_number, table.iter_column(name))
                if is_numeric_column(name)
                else table.iter_column(name)
            )
            for name in result_columns
        ),
        *table.get_id_columns(),
    ]
    for row, row_cells in enumerate(zip(*columns, strict=True)):
        if row not in reviewed_rows and row not in session.below_threshold_rows:
            yield row_cells + empty_review_cells
            continue
        case = session.get_case(row)
        if case.revised is not case.original or row in session.below_threshold_rows:
            revised = build_result_row(
                case.key.path,
                case.revised,
                session.schema,
                session.model_version,
                session.model.content_hash,
            )
            if table.find_column_index("doubts") is None:  # the values would be imputed
                revised["doubts"] = ""
            row_cells = (*revised.values(), *row_cells[len(result_columns) :])
        yield row_cells + (
            _build_review_cells(case) if row in reviewed_rows else empty_review_cells
        )


def _build_review_cells(case: ReviewCase) -> tuple[str, ...]:
    review_state, original_concepts = case.review_state, case.original.concepts
    reviewed_groups = [group for group in case.revised.concepts if group in case.reviewed_concepts]
    return (
        review_state.progress,
        review_state.diagnosis or "",
        case.original.label or "",
        "; ".join(
            f"{group} (was {format_concept_value(original_concepts.get(group)) or 'unanswered'})"
            for group in reviewed_groups
            if case.reviewed_concepts[group] != original_concepts.get(group)
        ),
        "; ".join(
            group
            for group in reviewed_groups
            if case.reviewed_concepts[group] == original_concepts.get(group)
        ),
        "yes" if review_state.ood_override else "",
        review_state.patient or "",
        "; ".join(review_state.reviewers),
        review_state.updated_at.isoformat() if review_state.updated_at else "",
    )
