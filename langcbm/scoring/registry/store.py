"""The MLflow store: `MLFLOW_TRACKING_URI`, or else a SQLite database inside the project.

A SQLite store keeps its artifacts in a directory beside the database. Errors of any store are
converted to one message that names the fix.
"""

import json
import os
import re
import shlex
import shutil
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from mlflow.artifacts import list_artifacts
from mlflow.client import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from langcbm.errors import LangCBMError, UnavailableError
from langcbm.files import commit_path

PROJECT_DATABASE = Path("mlflow", "mlflow.db")

_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)

# MLflow gives an outage no error code, and keeps only the text of a download that failed.
_OUTAGE_PATTERN = re.compile(
    r"API request to .+? failed with (exception|timeout|error code (408|429|5\d\d))"
    r"|^TEMPORARILY_UNAVAILABLE|Connection broken|Could not connect to the endpoint URL"
)
_AUTH_ERROR_PATTERN = re.compile(r"error code 40[13]|40[13] Client Error")


@dataclass(frozen=True)
class MlflowStore:
    """An open store. `artifact_root` is None if a server chooses the artifact location."""

    client: MlflowClient
    tracking_uri: str
    artifact_root: str | None


@contextmanager
def open_store(*, create: bool = False) -> Iterator[MlflowStore]:
    """Open the store, and convert its errors inside the block to one message.

    Raises:
        UnavailableError: if its server cannot be reached or keeps failing.
        LangCBMError: for any other error of the store.
    """
    try:
        yield _connect(create)
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        raise _convert_error("Cannot use the MLflow store", error) from error


def _connect(create: bool) -> MlflowStore:
    configured_uri = os.environ.get("MLFLOW_TRACKING_URI")
    if configured_uri and not configured_uri.startswith("sqlite:///"):
        return MlflowStore(MlflowClient(configured_uri), configured_uri, None)
    database = _find_database(configured_uri).resolve()
    if not database.is_file():
        if not create:
            raise LangCBMError(
                f"There is no model registry at {database}. "
                "Run `dvc repro` to fill it, or set MLFLOW_TRACKING_URI to another."
            )
        create_database(database)
    if not configured_uri:
        _relocate_artifact_uris(database)
    uri = _build_sqlite_uri(database, make_url(configured_uri).query if configured_uri else {})
    return MlflowStore(MlflowClient(uri), uri, _get_artifact_root(database))


def _find_database(tracking_uri: str | None) -> Path:
    if tracking_uri:
        return _get_workspace_directory() / (make_url(tracking_uri).database or "")
    if project_directory := find_project_directory():
        return project_directory / PROJECT_DATABASE
    raise LangCBMError(
        f"There is no model registry here: {Path.cwd()} is not inside a project. "
        "Change to the project directory, or set MLFLOW_TRACKING_URI."
    )


def find_project_directory() -> Path | None:
    """Return the project that contains the working directory, if any."""
    start = _get_workspace_directory()
    for directory in (start, *start.parents):
        if (directory / "dvc.yaml").is_file() and (directory / "params.yaml").is_file():
            return directory
    return None


def _get_workspace_directory() -> Path:
    """Return the working directory, or for `dvc exp run --temp` or `--queue` the original project.

    DVC runs those in a copy under `.dvc/tmp/exps`, and would delete a store created there.
    """
    working_directory = Path.cwd()
    for directory in working_directory.parents:
        if directory.match(".dvc/tmp/exps"):
            return directory.parents[2]
    return working_directory


def create_database(database: Path) -> None:
    """Create the database atomically: a kill during MLflow's migrations would corrupt it."""
    database.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".new-", dir=database.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, database.name)
        # SQLite would create the file as 0644, which no umask makes group-writable.
        temporary_path.touch()
        MlflowClient(_build_sqlite_uri(temporary_path, {}))
        if not database.exists():  # a parallel DVC experiment may have created it meanwhile
            commit_path(temporary_path, database)
    _relocate_artifact_uris(database)


def _relocate_artifact_uris(database: Path) -> None:
    """Point every artifact location at the directory beside `database`.

    MLflow records absolute paths and has no API to change them, so a project that was moved or
    copied would keep reading and writing its old location.
    """
    new_root = _get_artifact_root(database)
    with closing(sqlite3.connect(database)) as connection, connection:
        # The default experiment always exists, at `<root>/0`.
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
        old_root = connection.execute(query).fetchone()[0].removesuffix("/0")
        if old_root != new_root:
            for table, column in _LOCATION_COLUMNS:
                update = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
                connection.execute(update, (old_root, new_root))


def _build_sqlite_uri(database: Path, query: Mapping[str, str | Sequence[str]]) -> str:
    return URL.create("sqlite", database=str(database), query=query).render_as_string()


def _get_artifact_root(database: Path) -> str:
    return (database.parent / "artifacts").as_uri()


def has_artifacts(store: MlflowStore, artifact_uri: str) -> bool:
    with convert_artifact_errors(artifact_uri):
        return bool(list_artifacts(artifact_uri, tracking_uri=store.tracking_uri))


def copy_without_modes(source: Path, destination: Path) -> None:
    """Copy a directory's files. Unlike with `copytree`, the copies' modes follow the umask."""
    destination.mkdir(exist_ok=True)
    for file in filter(Path.is_file, source.rglob("*")):
        copy = destination / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def get_server_url(tracking_uri: str) -> str | None:
    """Return the URL of a tracking server without credentials, or None for any other store."""
    is_server = tracking_uri.startswith(("http:", "https:"))
    return _remove_credentials(tracking_uri).rstrip("/") if is_server else None


@contextmanager
def convert_artifact_errors(artifact_uri: str) -> Iterator[None]:
    """Convert any error in the block to one message. Its type varies by storage library."""
    try:
        yield
    except Exception as error:
        context = f"Cannot use the MLflow artifact location {_remove_credentials(artifact_uri)}"
        raise _convert_error(context, error) from error


@contextmanager
def ignore_error_code(error_code: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise


def _convert_error(context: str, error: Exception) -> LangCBMError:
    message = f"{context}: {str(error).rstrip('.')}. {_get_advice(error)}".rstrip()
    # An untrusted certificate is not transient.
    is_outage = _OUTAGE_PATTERN.search(str(error)) and "CERTIFICATE_VERIFY_FAILED" not in message
    return UnavailableError(message) if is_outage else LangCBMError(message)


def _get_advice(error: Exception) -> str:
    """Return the step that fixes a missing library, a rejected login or a missing permission."""
    if isinstance(error, ModuleNotFoundError):
        return f"Install the package that provides `{error.name}`."
    server_url = get_server_url(os.environ.get("MLFLOW_TRACKING_URI", ""))
    status = _AUTH_ERROR_PATTERN.search(str(error))
    if not server_url or not status:
        return ""
    if "401" in status[0]:
        return "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD to a login of the server."
    if "Invalid Host header" in str(error):
        return "Add this host name to the server's --allowed-hosts (compose: MLFLOW_PUBLIC_HOST)."
    username = os.environ.get("MLFLOW_TRACKING_USERNAME", "USERNAME")
    commands = [
        _format_grant_command(server_url, username, resource_type)
        for resource_type in ("experiment", "registered_model")
    ]
    advice = (
        f"The user {username!r} lacks permission: by default, a user may only read what others "
        "created. To let this user train, register and promote, an administrator runs:"
    )
    return "\n  ".join([advice, *commands])


def _format_grant_command(server_url: str, username: str, resource_type: str) -> str:
    grant = {
        "username": username,
        "resource_type": resource_type,
        "resource_id": "*",
        "permission": "EDIT",
    }
    endpoint = f"{server_url}/api/3.0/mlflow/users/permissions/grant"
    options = ["--user", "admin", "--header", "Content-Type: application/json"]
    return shlex.join(["curl", *options, "--data", json.dumps(grant), endpoint])


def _remove_credentials(uri: str) -> str:
    credentials, separator, _ = urlsplit(uri).netloc.rpartition("@")
    return uri.replace(credentials + separator, "", 1)
