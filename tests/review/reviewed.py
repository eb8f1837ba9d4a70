"""Writes results and corrections without a model or the review page."""

from langcbm.hashing import hash_file
from langcbm.review.corrections import (
    CONCEPT_FIELD_PREFIX,
    CorrectionEntry,
    CorrectionLog,
    FieldChange,
)
from langcbm.review.table import ResultsTable
from langcbm.scoring.results import get_table_writer


def write_minimal_results(results, images, names, *, ood_names=(), ids=None):
    """Write only the required columns. There is no run record, so readers need `images`.

    `ids` has a manifest's columns, each with one cell for each name.
    """
    table = {
        "path": names,
        "status": ["review"] * len(names),
        **{column_name: [""] * len(names) for column_name in ("reason", "label", "description")},
        "sha256": [hash_file(images / name) for name in names],
        "model_version": ["shapes/1"] * len(names),
        "foreign": ["yes" if name in ood_names else "no" for name in names],
        **(ids or {}),
    }
    get_table_writer(results)(results, dict.fromkeys(table, str), zip(*table.values(), strict=True))
    return results


def append_correction(results, path, concepts=None, *, reviewer="reader 1", **fields):
    """Append an entry for `path`. `fields`: diagnosis, patient, vouched, unassessable."""
    table = ResultsTable(results)
    row = list(table.iter_column("path")).index(path)
    values = {
        CONCEPT_FIELD_PREFIX + group: value for group, value in (concepts or {}).items()
    } | fields
    entry = CorrectionEntry(
        who=reviewer,
        path=path,
        sha256=table.case_keys[row].sha256,
        model_version=table.get_cell(row, "model_version"),
        foreign=table.is_ood(row),
        changes=[FieldChange(field=name, new=value) for name, value in values.items()],
    )
    CorrectionLog(results).append(entry)
    return entry
