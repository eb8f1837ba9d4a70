"""Resolving a `models:/` URI, an alias or a number to a registered model version."""

import re
from collections.abc import Mapping

from mlflow.entities.model_registry import ModelVersion, RegisteredModel

from langcbm.errors import LangCBMError, format_list
from langcbm.scoring.registry.store import MlflowStore, ignore_error_code

CANDIDATE_ALIAS = "candidate"
CHAMPION_ALIAS = "champion"
CONTENT_HASH_TAG = "content_hash"

_MODEL_URI_PATTERN = re.compile(
    r"models:/(?P<name>[^/]+)(?:/(?P<number>[0-9]{1,9})|@(?P<alias>[^/@]+))"
)


def resolve_model_uri(store: MlflowStore, uri: str) -> ModelVersion:
    """Return the version that `models:/NAME@alias` or `models:/NAME/3` currently refers to."""
    match = _MODEL_URI_PATTERN.fullmatch(uri)
    if match is None:
        raise LangCBMError(f"{uri} must look like models:/NAME@{CHAMPION_ALIAS} or models:/NAME/3.")
    name, alias = match["name"], match["alias"]
    if alias is None:
        return get_version_by_number(store, name, int(match["number"]))
    version = find_version_by_alias(store, name, alias)
    if version is None:
        raise LangCBMError(
            _format_missing_alias_error(name, alias, _get_registered_model(store, name).aliases)
        )
    return version


def get_version_by_number(store: MlflowStore, name: str, number: int) -> ModelVersion:
    newest = max(
        (int(v.version) for v in _get_registered_model(store, name).latest_versions or ()),
        default=None,
    )
    with ignore_error_code("RESOURCE_DOES_NOT_EXIST"):
        return store.client.get_model_version(name, str(number))
    hint = f" The newest is {newest}." if newest else ""
    raise LangCBMError(f"{name} has no version {number}.{hint}")


def find_version_by_alias(store: MlflowStore, name: str, alias: str) -> ModelVersion | None:
    number = _get_registered_model(store, name).aliases.get(alias)
    return store.client.get_model_version(name, number) if number else None


def find_registered_model(store: MlflowStore, name: str) -> RegisteredModel | None:
    with ignore_error_code("RESOURCE_DOES_NOT_EXIST"):
        return store.client.get_registered_model(name)
    return None


def get_download_uri(store: MlflowStore, version: ModelVersion) -> str:
    """Return the URI of the files. The `source` of a copied version only names the original."""
    return store.client.get_model_version_download_uri(version.name, version.version)


def format_version(label: str, content_hash: str) -> str:
    """Return `NAME/3 (content hash …)`. Another store may give the number to another model."""
    return f"{label} (content hash {content_hash[:12]})"


def _format_missing_alias_error(name: str, alias: str, aliases: Mapping[str, str]) -> str:
    message = f"{name} has no alias `{alias}`."
    if aliases:
        message += f" It has {format_list(f'`{a}` (version {n})' for a, n in aliases.items())}."
    if alias == CHAMPION_ALIAS:
        message += (
            f" Set it with `langcbm promote {name} {aliases.get(CANDIDATE_ALIAS, 'VERSION')}`."
        )
    return message


def _get_registered_model(store: MlflowStore, name: str) -> RegisteredModel:
    model = find_registered_model(store, name)
    if model is None:
        model_names = format_list(other.name for other in store.client.search_registered_models())
        raise LangCBMError(f"The registry has no model {name!r}. Models: {model_names or 'none'}.")
    return model
