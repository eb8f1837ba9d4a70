"""A project's git and DVC repository: creating it, versioning its data and querying its state."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any

from langcbm.data.confirmed import (
    CASES_DIRECTORY_NAME,
    CASES_FILENAME,
    WITHDRAWALS_FILENAME,
    read_revisions,
)
from langcbm.errors import LangCBMError
from langcbm.files import atomic_write
from langcbm.pipeline import paths
from langcbm.pipeline.project_files import FileTransaction, is_group_shared
from langcbm.serialization import StrictModel

_GITIGNORE_LINES = [
    "/outputs/",
    "/mlflow/",
    "/dvc_plots/",
    "__pycache__/",
    ".venv/",
    "# Results and their corrections can name patients.",
    "/results*.*",
    "/corrected*.*",
    "*.run.json",
    "*.corrections.jsonl*",
    ".*.job/",
]
_CASES_DIRECTORY = paths.DATA / CASES_DIRECTORY_NAME
_LAST_CHECK_PATH = Path(".dvc", "tmp", "checked_versions.json")


class _DataVersions(StrictModel):
    """DVC's directory hashes: the one in git's index, and that of the files on disk."""

    staged: str = ""
    on_disk: str = ""


def init_repository(project: Path, transaction: FileTransaction, *, track_data: bool) -> None:
    if shutil.which("git") is None:
        raise LangCBMError("A project needs git, which is not installed.")
    transaction.append_missing_lines(project / ".gitignore", _GITIGNORE_LINES)
    # Status 1 is "not ignored". DVC cannot work outside a work tree, or where one ignores it.
    if _run_git(project, "check-ignore", "dvc.yaml").returncode != 1:
        transaction.reserve_path(project / ".git")
        sharing_options = ["--shared=group"] if is_group_shared() else []
        _raise_on_failure(_run_git(project, "init", *sharing_options), "git init")
    created_names: list[str] = []
    if not (project / ".dvc").exists():
        created_names = [name for name in (".dvc", ".dvcignore") if not (project / name).exists()]
        for name in created_names:
            transaction.reserve_path(project / name)
        # `dvc init` also stages what it creates.
        transaction.rollback_stack.callback(
            _run_git, project, "rm", "-rf", "--cached", "--ignore-unmatch", *created_names
        )
        _run_dvc(project, "init", *([] if (project / ".git").exists() else ["--subdir"]))
    transaction.append_missing_lines(project / ".dvc" / "config", [])
    _run_dvc(project, "config", "core.analytics", "false")
    _run_dvc(project, "config", "core.check_update", "false")
    if is_group_shared():
        transaction.append_missing_lines(project / ".dvc" / "config.local", [])
        _run_dvc(project, "config", "--local", "cache.shared", "group")
    if created_names:  # or a plain `git commit` would give every clone DVC's analytics
        _raise_on_failure(_run_git(project, "add", "--update", *created_names), "git add")
    if track_data:
        transaction.reserve_path(project / f"{paths.DATA}.dvc")
        track_with_dvc(project, paths.DATA)
    record_environment(project)


def record_environment(project: Path) -> None:
    """Tell pipelines/run, through an untracked file for each user, where this Python is."""
    with atomic_write(project / ".dvc" / "tmp" / f"environment-{os.geteuid()}") as temporary_path:
        temporary_path.write_bytes(os.fsencode(Path(sys.executable).parent) + b"\n")


def find_stale_stages(project: Path) -> tuple[list[str], list[str]]:
    """Return the stages of dvc.yaml whose inputs changed, and the other stages downstream of them.

    Stages that DVC runs every time are left out.
    """
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with chdir(project), Repo() as repo:
            status, graph = repo.status(["dvc.yaml"]), repo.index.graph
            stages = [s for s in repo.stage.load_file("dvc.yaml") if not s.always_changed]
    except DvcException as error:
        raise LangCBMError(f"`dvc status` failed: {error}") from error
    stale = {stage for stage in stages if stage.name in status}
    affected, pending = set(stale), list(stale)
    while pending:
        dependents = set(graph.predecessors(pending.pop())) - affected
        affected |= dependents
        pending += dependents
    return (
        [stage.name for stage in stages if stage in stale],
        [stage.name for stage in stages if stage in affected - stale],
    )


def track_with_dvc(project: Path, path: Path) -> None:
    """Run `dvc add`. Inside a tracked directory, that updates only the entry for `path`."""
    _run_dvc(project, "add", str(path))


def find_uncommitted_files(project: Path, path: Path) -> list[Path]:
    """Return the files in `path` that differ, or may differ, from the data's DVC version."""
    # Given only `path`, DVC reports nothing if both it and the version's listing are missing.
    status = json.loads(
        _run_dvc(project, "data", "status", "--granular", "--json", str(paths.DATA))
    )
    return sorted(
        Path(name)
        for change, names in status.get("uncommitted", {}).items()
        for name in names
        if change == "unknown" or (Path(name).is_relative_to(path) and not name.endswith(os.sep))
    )


def read_staged_version(project: Path, path: Path) -> str | None:
    """Return the directory hash in git's index for `path`.dvc, or None if git has no such entry."""
    if shutil.which("git") is None:
        return None
    match = re.search(r"\bmd5: (\w+\.dir)", _run_git(project, "show", f":./{path}.dvc").stdout)
    return match[1] if match else None


def restore_staged_version(project: Path, path: Path) -> None:
    """Reset `path`.dvc to git's index. The files in `path` do not change."""
    _raise_on_failure(_run_git(project, "checkout", "--", f"{path}.dvc"), "git checkout")


def require_pulled_data(project: Path) -> None:
    """Allow local edits and `learn`'s withdrawals, but not data that predates git's version.

    `dvc repro` treats whatever is in data/ as a deliberate edit, and rewrites data.dvc to match.
    After `git pull` without `dvc pull`, that reverts a colleague's changes. It happens before any
    stage runs, so the reference here is the .dvc file in git's index.

    Raises:
        LangCBMError: with the command to run. A .dvc file that DVC has rewritten is restored first,
            or `dvc pull` would fetch nothing and the next commit would record the loss.
    """
    for directory in (paths.DATA, _CASES_DIRECTORY):  # a lines project tracks only the second
        # DVC itself refuses a missing directory, or fetches it under `dvc repro --pull`.
        if not (project / directory).is_dir() or not (project / f"{directory}.dvc").is_file():
            continue
        staged_version = read_staged_version(project, directory)
        if staged_version and (problem := _check_version(project, directory, staged_version)):
            restore_staged_version(project, directory)
            raise LangCBMError(
                f"{directory}/ is behind the version that {directory}.dvc names in git: {problem}. "
                "Continuing could drop somebody's cases or edits.\n"
                "Run `dvc pull` (with no remote, `dvc checkout`), and then this command again. "
                f"That replaces your changes to {directory}/, so copy those elsewhere first.\n"
                "To discard git's version deliberately, run "
                f"`dvc add {directory} && git add {directory}.dvc`."
            )


def _check_version(project: Path, directory: Path, staged_version: str) -> str | None:
    """Return why `directory` is behind `staged_version`, or record that it is not."""
    from dvc.repo import Repo

    record = project / _LAST_CHECK_PATH
    previous = _DataVersions.read_json(record) if record.exists() else _DataVersions()
    with Repo(str(project)) as repo:
        (output,) = repo.stage.load_one(str(project.absolute() / f"{directory}.dvc")).outs
        current = _DataVersions(staged=staged_version, on_disk=output.get_hash().value)
        cache = repo.cache.local
    if current.on_disk != current.staged:
        is_new = current.staged != previous.staged
        if is_new and current.on_disk == previous.on_disk:
            return "that version changed, and the files did not"
        try:
            if count := _count_outdated_cases(project, directory, cache, staged_version):
                return f"confirmed cases that are missing or out of date: {count:,}"
        except FileNotFoundError:
            if is_new:  # otherwise it was here, and `dvc gc` has removed it since
                return "that version has not been pulled"
    with atomic_write(record) as temporary_path:
        current.write_json(temporary_path)
    return None


def _count_outdated_cases(project: Path, directory: Path, cache: Any, version: str) -> int:
    """Count the cases whose revision on disk is lower than in `version`.

    Raises:
        FileNotFoundError: if DVC's cache lacks the listing or the case files of `version`.
    """
    listing = json.loads(Path(cache.oid_to_path(version)).read_bytes())
    hashes = {directory / entry["relpath"]: entry["md5"] for entry in listing}
    local_files, staged_files = {}, {}
    for name in (CASES_FILENAME, WITHDRAWALS_FILENAME):
        if (project / _CASES_DIRECTORY / name).exists():
            local_files[name] = project / _CASES_DIRECTORY / name
        if md5 := hashes.get(_CASES_DIRECTORY / name):
            staged_files[name] = Path(cache.oid_to_path(md5)).resolve(strict=True)
    local_revisions = read_revisions(local_files)
    return sum(
        local_revisions.get(case_id, 0) < revision
        for case_id, revision in read_revisions(staged_files).items()
    )


def _run_git(project: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["git", *arguments], cwd=project, capture_output=True, text=True)


def _run_dvc(project: Path, *arguments: str) -> str:
    environment = {**os.environ, "DVC_NO_ANALYTICS": "1"}
    command = [sys.executable, "-m", "dvc", *arguments]
    result = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    _raise_on_failure(result, f"dvc {arguments[0]}")
    return result.stdout


def _raise_on_failure(result: subprocess.CompletedProcess[str], name: str) -> None:
    if result.returncode:
        raise LangCBMError(f"`{name}` failed: {(result.stderr or result.stdout).strip()}")
