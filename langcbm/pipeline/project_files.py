"""Create a project's files as one transaction, and restrict access to its directory."""

import os
import shutil
import stat
from contextlib import ExitStack
from pathlib import Path

from langcbm.errors import LangCBMError
from langcbm.runtime import UMASK_VARIABLE, get_data_umask


class FileTransaction:
    """Creates files without overwriting, and pushes each change's inverse on `rollback_stack`."""

    def __init__(self, rollback_stack: ExitStack) -> None:
        self.rollback_stack = rollback_stack

    def reserve_path(self, path: Path) -> None:
        """Create the parent directories of `path`, which the caller is about to create."""
        if path.exists() or path.is_symlink():
            raise LangCBMError(
                f"{path} exists, and init never overwrites a file. Move it, or use a new directory."
            )
        if not path.parent.exists():
            self.reserve_path(path.parent)
            path.parent.mkdir()
        self.rollback_stack.callback(_remove_path, path)

    def write_text(self, path: Path, text: str) -> None:
        self.reserve_path(path)
        path.write_text(text, encoding="utf-8")

    def copy_file(self, source: Path, path: Path) -> None:
        """Make a writable copy, unless `path` is `source` itself."""
        if source != path:
            self.reserve_path(path)
            shutil.copyfile(source, path)

    def append_missing_lines(self, path: Path, lines: list[str]) -> None:
        """Append those of `lines` that the file lacks."""
        if not path.exists():
            self.write_text(path, "")
        original = path.read_bytes()
        self.rollback_stack.callback(path.write_bytes, original)
        missing_lines = [
            line.encode() for line in lines if line.encode() not in original.splitlines()
        ]
        separator = b"\n" if original and not original.endswith(b"\n") else b""
        path.write_bytes(original + separator + b"".join(line + b"\n" for line in missing_lines))


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def is_group_shared() -> bool:
    """Whether the data umask lets the group write."""
    return not get_data_umask() & stat.S_IWGRP


def restrict_project_directory(project: Path) -> list[str]:
    """Remove the permissions that the data umask denies, and return a notice if there were any.

    DVC and git write under the user's own umask, and DVC's cache is world-readable regardless, so
    only the top directory can protect everything in a project.

    Raises:
        LangCBMError: if other users can access `project`, and the current user does not own it.
    """
    status = project.stat()
    mode = stat.S_IMODE(status.st_mode)
    restricted_mode = mode & ~get_data_umask()
    if status.st_uid != os.geteuid():
        if (mode ^ restricted_mode) & stat.S_IXOTH:
            raise LangCBMError(
                f"{project.resolve()} is open to every local user (mode {mode:o}), and only its "
                "owner can change that. Have the owner run `chmod o-rwx` on it, or use a "
                "directory of your own."
            )
        return []
    if restricted_mode == mode:
        return []
    project.chmod(restricted_mode)
    advice = "" if is_group_shared() else f" To share it with a group, see {UMASK_VARIABLE}."
    return [
        f"Changed the mode of {project.resolve()} from {mode:o} to {restricted_mode:o}, "
        f"since a project holds patient data.{advice}"
    ]
