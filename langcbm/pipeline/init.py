"""`langcbm init`: create a project from a preset or from the user's table."""

import os
import re
import shlex
from contextlib import ExitStack, chdir
from pathlib import Path

from langcbm.concepts.schema import Schema
from langcbm.data.image_directory import ImageDirectory
from langcbm.data.lines import LinesSettings
from langcbm.data.sources import (
    WBCATT_COLUMNS,
    DataSettings,
    TableSettings,
    find_wbcatt_files,
    read_data_settings,
    read_table_rows,
    read_wbcatt_rows,
)
from langcbm.data.splits import SPLITS_FILENAME, find_missing_splits
from langcbm.data.stratification import stratify_splits
from langcbm.errors import LangCBMError, format_list
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.pipeline import paths, presets
from langcbm.pipeline.data_import import copy_images, import_download, import_table
from langcbm.pipeline.params_file import ParamsFiles, merge_params
from langcbm.pipeline.project_files import FileTransaction, restrict_project_directory
from langcbm.pipeline.repository import init_repository
from langcbm.pipeline.upgrade import compute_shipped_checksums
from langcbm.serialization import STUDY_PARAMS_PATH
from langcbm.tables.sheet import read_sheet

_LINES_DATA_README = "The lines preset generates its images, so this directory holds no data.\n"


def init_project(
    directory: Path,
    *,
    preset: str | None = None,
    data: Path | None = None,
    table: Path | None = None,
    concepts: Path | None = None,
    recipe: str = "cpu",
    name: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
) -> list[str]:
    """Create a project in `directory`, and return a report that ends with the next steps.

    `data` is a preset's download, or the directory of a table's images. `concepts` is ISIC's
    table of concepts, or the list of AwA2's attributes to keep.

    Raises:
        LangCBMError: for anything that the user can fix. `directory` is then as it was before.
    """
    if (preset is None) == (table is None):
        raise LangCBMError(
            f"Give either --table FILE or --preset with: {format_list(presets.PRESET_NAMES)}."
        )
    if preset is not None and preset not in presets.PRESET_NAMES:
        raise LangCBMError(
            f"There is no preset {preset!r}. Presets: {format_list(presets.PRESET_NAMES)}."
        )
    if preset is not None and (image_column or label_column):
        raise LangCBMError("--image-column and --label-column go with --table, not --preset.")
    if concepts is not None and preset not in ("awa2", "isic"):
        raise LangCBMError("--concepts goes with the presets awa2 and isic.")
    if recipe not in presets.RECIPE_NAMES:
        raise LangCBMError(
            f"There is no recipe {recipe!r}. Recipes: {format_list(presets.RECIPE_NAMES)}."
        )
    if data is not None and not data.is_dir():
        raise LangCBMError(f"--data must be a directory, and {data} is not one.")
    if name is not None and name != _sanitize_name(name):
        raise LangCBMError(f"{name!r} cannot name a model. Try --name {_sanitize_name(name)}.")
    root, data = _normalize_path(directory), data and _normalize_path(data)
    name = name or preset or _sanitize_name(root.name)

    try:
        with ExitStack() as rollback_stack:
            transaction = FileTransaction(rollback_stack)
            _copy_pipeline(root, transaction)
            mode = root.stat().st_mode
            if notices := restrict_project_directory(root):
                rollback_stack.callback(root.chmod, mode)
            table_settings: TableSettings | None
            if table is not None:
                table_settings, report = import_table(
                    _normalize_path(table),
                    data,
                    root,
                    transaction,
                    image_column=image_column,
                    label_column=label_column,
                )
            else:
                table_settings, report = _import_preset(
                    str(preset), data, concepts, root, transaction
                )
            overrides = {
                "name": name,
                **({"data": table_settings.model_dump()} if table_settings else {}),
            }
            params = merge_params(presets.list_params_files(preset, recipe), overrides)
            params_files, _ = ParamsFiles(params).move_study_sections()
            transaction.write_text(root / paths.PARAMS, params_files.main)
            transaction.write_text(root / STUDY_PARAMS_PATH, params_files.studies)
            settings = read_data_settings(root / paths.PARAMS)
            report += _store_splits(settings, root, transaction)
            init_repository(root, transaction, track_data=not isinstance(settings, LinesSettings))
            rollback_stack.pop_all()
    except OSError as error:
        raise LangCBMError(f"Cannot create the project in {directory}: {error}") from error
    is_schema_inferred = table is not None or preset == "isic"
    return [
        *report,
        *notices,
        f"Created {directory}, whose model is named {name}. Next:",
        f"  cd {shlex.quote(str(directory))}",
        *(
            [f"  read {paths.SCHEMA}, and correct its groups and sentences"]
            if is_schema_inferred
            else []
        ),
        *(f"  {step}" for step in presets.list_setup_commands(preset, recipe)),
        "  dvc repro",
    ]


def _copy_pipeline(root: Path, transaction: FileTransaction) -> None:
    checksums = compute_shipped_checksums()
    for name in checksums.files:
        transaction.copy_file(PACKAGE_DATA_DIRECTORY / name, root / name)
    transaction.reserve_path(root / paths.CHECKSUMS)
    checksums.write_json(root / paths.CHECKSUMS)


def _import_preset(
    preset: str, data: Path | None, concepts: Path | None, root: Path, transaction: FileTransaction
) -> tuple[TableSettings | None, list[str]]:
    """Return the `data` section, if it replaces the preset's, and the report's lines."""
    if preset == "lines":
        if data is not None:
            raise LangCBMError(f"The preset {preset} generates its images, and takes no --data.")
        transaction.copy_file(presets.get_preset_schema_path(preset), root / paths.SCHEMA)
        transaction.write_text(root / paths.DATA / "README.md", _LINES_DATA_README)
        return None, []
    if data is None:
        raise LangCBMError(f"The preset {preset} needs --data, the directory of its download.")
    if preset != "wbcatt":
        return import_download(
            presets.read_preset_download(preset, data, concepts), root, transaction
        )
    transaction.copy_file(presets.get_preset_schema_path(preset), root / paths.SCHEMA)
    tables = find_wbcatt_files(data).values()
    for table in tables:
        transaction.copy_file(table, root / paths.DATA / table.name)
    sheets, images = [read_sheet(table) for table in tables], ImageDirectory(data)
    return None, copy_images(sheets, WBCATT_COLUMNS.image, images, root / paths.DATA, transaction)


def _store_splits(settings: DataSettings, root: Path, transaction: FileTransaction) -> list[str]:
    """Read the project's copy of the data, so that an invalid cell stops init and not a stage."""
    if isinstance(settings, LinesSettings):
        return []
    with chdir(root):
        schema = Schema.load(paths.SCHEMA)
        if isinstance(settings, TableSettings):
            rows = read_table_rows(settings, schema, paths.DATA)
        else:
            rows = read_wbcatt_rows(schema, paths.DATA)
    derived_splits = find_missing_splits(rows)
    if not derived_splits and all(row.requested_split for row in rows):
        return ["The splits are used as given."]
    splits_path = paths.DATA / SPLITS_FILENAME
    transaction.reserve_path(root / splits_path)
    stratify_splits(rows, settings.seed).write_json(root / splits_path)
    report = [
        f"No {split} rows are given, so some of train are held out." for split in derived_splits
    ]
    return [*report, f"Chose splits stratified by label, and stored them in {splits_path}."]


def _normalize_path(path: Path) -> Path:
    # Symbolic links stay unresolved, since a table's paths may go through them.
    return Path(os.path.normpath(path.absolute()))


def _sanitize_name(name: str) -> str:
    """Return a name that is valid in `models:/NAME@champion`."""
    return re.sub(r"[^\w.-]+", "-", name).strip("-.") or "model"
