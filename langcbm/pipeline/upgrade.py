"""`langcbm upgrade`: update a project's scripts, dvc.yaml files and settings to this release.

Every write is atomic, and they are ordered so that running the command again completes an
interrupted upgrade.
"""

import hashlib
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from langcbm.errors import LangCBMError, format_list
from langcbm.files import PACKAGE_DATA_DIRECTORY, atomic_write
from langcbm.pipeline import paths
from langcbm.pipeline.params_file import ParamsFiles
from langcbm.pipeline.repository import find_stale_stages, record_environment
from langcbm.serialization import STUDY_PARAMS_PATH, StrictModel, read_params

_STUDY_PIPELINE = "pipelines/studies/dvc.yaml"
# pipelines/run is last: until it is replaced, the first release's copy stops `dvc repro`.
_FILE_PATTERNS = (
    "pipelines/*.py",
    "pipelines/studies/*.py",
    _STUDY_PIPELINE,
    "dvc.yaml",
    "pipelines/run",
)
_FIRST_RELEASE_CHECKSUMS = Path(__file__).with_name("first_release_checksums.json")


class Checksums(StrictModel):
    """pipelines/checksums.json: what `init` or `upgrade` last wrote into a project."""

    files: dict[str, str]
    """The SHA-256 of each file as shipped, by relative path. Any other content is a user's edit."""
    default_params: str = ""
    """The SHA-256 of the shipped settings, so that absent ones are added once for each release."""


def compute_shipped_checksums() -> Checksums:
    return Checksums(
        files={
            path.relative_to(PACKAGE_DATA_DIRECTORY).as_posix(): _compute_checksum(path)
            for pattern in _FILE_PATTERNS
            for path in sorted(PACKAGE_DATA_DIRECTORY.glob(pattern))
        },
        default_params=_compute_checksum(
            PACKAGE_DATA_DIRECTORY / paths.PARAMS, PACKAGE_DATA_DIRECTORY / STUDY_PARAMS_PATH
        ),
    )


def needs_upgrade(project: Path) -> bool:
    """Whether this release ships other pipeline files than `project` has recorded."""
    path = project / paths.CHECKSUMS
    return path.exists() and Checksums.read_json(path).files != compute_shipped_checksums().files


def upgrade_project(project: Path) -> list[str]:
    """Upgrade `project`, and return a report of what changed, what was kept and what will rerun.

    Raises:
        LangCBMError: if `project` is not a project, or its settings cannot be read.
    """
    if not (project / paths.PARAMS).is_file() or not (project / ".dvc").is_dir():
        raise LangCBMError(
            f"{project.resolve()} is not a LangCBM project: it lacks {paths.PARAMS} or .dvc. "
            "Run `langcbm upgrade` in a directory that `langcbm init` created."
        )
    read_params(project / paths.PARAMS)  # an invalid file must fail before anything is written
    record_environment(project)
    # LangCBM's own checkout is a project, and holds the shipped files themselves.
    report = [] if project.samefile(PACKAGE_DATA_DIRECTORY) else _upgrade_files(project)
    return [*(report or ["The project is up to date."]), *_describe_reruns(project)]


def _upgrade_files(project: Path) -> list[str]:
    checksums_path = project / paths.CHECKSUMS
    first_release = Checksums.read_json(_FIRST_RELEASE_CHECKSUMS)
    recorded = Checksums.read_json(checksums_path) if checksums_path.exists() else first_release
    shipped = compute_shipped_checksums()

    outdated_names, edited_names = [], []
    for name in shipped.files | recorded.files:
        checksum = _compute_checksum(project / name) if (project / name).exists() else None
        if checksum == shipped.files.get(name):
            continue
        if checksum in (None, recorded.files.get(name), first_release.files.get(name)):
            outdated_names.append(name)
        elif name in shipped.files and recorded.files.get(name) != shipped.files[name]:
            edited_names.append(name)

    # The first release's pipelines/studies/dvc.yaml needs its settings in params.yaml.
    can_move_sections = _STUDY_PIPELINE not in edited_names or (
        paths.RESOLVED_PARAMS.as_posix().encode() in (project / _STUDY_PIPELINE).read_bytes()
    )
    report = _upgrade_params(
        project,
        move_sections=can_move_sections,
        add_settings=recorded.default_params != shipped.default_params,
    )
    report += _replace_files(project, outdated_names, shipped.files)

    # An edited file keeps the checksum of the version that it was edited from.
    files = {
        name: recorded.files.get(name, "") if name in edited_names else checksum
        for name, checksum in shipped.files.items()
    }
    checksums = Checksums(files=files, default_params=shipped.default_params)
    if checksums != recorded:
        _write_file(checksums_path, (checksums.model_dump_json(indent=2) + "\n").encode())
    if report:
        report.append(
            f"Review the changes with `git diff`, and commit them with {paths.CHECKSUMS}."
        )
    if edited_names:
        report += [
            "These files have been edited, so they were kept. They may not work with this release:",
            *(f"  {name} (new version: {PACKAGE_DATA_DIRECTORY / name})" for name in edited_names),
            "Move each one aside, run `langcbm upgrade` again, and reapply your edits.",
        ]
    return report


def _upgrade_params(project: Path, *, move_sections: bool, add_settings: bool) -> list[str]:
    main_path, study_path = project / paths.PARAMS, project / STUDY_PARAMS_PATH
    files = original = ParamsFiles(
        main_path.read_text(encoding="utf-8"),
        study_path.read_text(encoding="utf-8") if study_path.exists() else "",
    )
    report = []
    if move_sections:
        files, sections = files.move_study_sections()
        if sections:
            report.append(
                f"Moved {format_list(sections)} from {paths.PARAMS} to {STUDY_PARAMS_PATH}. "
                f"To override one, use `dvc exp run -S {STUDY_PARAMS_PATH}:KEY=VALUE`."
            )
    if add_settings:
        files, names = files.add_absent_settings()
        if names:
            report.append(f"Added settings at their defaults: {format_list(names, len(names))}.")
    newline = "\r\n" if b"\r\n" in main_path.read_bytes() else "\n"
    # The studies' file is first, so that a moved section is always in at least one file.
    if files.studies != original.studies:
        _write_file(study_path, files.studies.replace("\n", newline).encode())
    if files.main != original.main:
        _write_file(main_path, files.main.replace("\n", newline).encode())
    return report


def _replace_files(project: Path, names: list[str], shipped_files: Mapping[str, str]) -> list[str]:
    updated_names = [name for name in names if name in shipped_files]
    removed_names = [name for name in names if name not in shipped_files]
    for name in updated_names:
        _write_file(project / name, (PACKAGE_DATA_DIRECTORY / name).read_bytes())
    for name in removed_names:
        (project / name).unlink()
    return [
        f"{action}: {format_list(sorted(changed_names), 3)}."
        for action, changed_names in (("Updated", updated_names), ("Removed", removed_names))
        if changed_names
    ]


def _describe_reruns(project: Path) -> list[str]:
    if not (project / "dvc.lock").exists():
        return ["`dvc repro` has not run yet, so it will run every stage."]
    # DVC sees changes of code and of default settings only after this stage.
    command = [sys.executable, "-P", str(paths.SCRIPTS / "fingerprint.py")]
    process = subprocess.run(command, cwd=project, capture_output=True, text=True)
    try:
        if process.returncode:
            raise LangCBMError(f"the `fingerprint` stage failed.\n{process.stderr.strip()}")
        stale_stages, dependent_stages = find_stale_stages(project)
    except LangCBMError as error:
        return [f"Cannot tell what `dvc repro` will rerun: {error}"]
    if not stale_stages:
        return ["`dvc repro` has nothing to rerun."]
    report = [f"`dvc repro` will rerun: {', '.join(stale_stages)}."]
    if dependent_stages:
        report.append(
            f"If their outputs change, it will also rerun: {', '.join(dependent_stages)}."
        )
    if "train_sft" in stale_stages:
        report.append("That retrains the model. Registered versions keep working without it.")
    return report


def _compute_checksum(*file_paths: Path) -> str:
    """Ignore line endings, which git may convert on checkout."""
    content = b"".join(path.read_bytes() for path in file_paths)
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def _write_file(path: Path, content: bytes) -> None:
    """Replace the content of `path`, keeping its mode and any symbolic link to it."""
    with atomic_write(path.resolve()) as temporary_path:
        temporary_path.write_bytes(content)
        if path.exists():
            shutil.copymode(path, temporary_path)
