"""`langcbm promote`: assigning the alias `champion` to a model version."""

import shlex

from langcbm.errors import LangCBMError
from langcbm.scoring.registry.download import open_model_version
from langcbm.scoring.registry.store import open_store
from langcbm.scoring.registry.versions import (
    CHAMPION_ALIAS,
    CONTENT_HASH_TAG,
    find_version_by_alias,
    format_version,
    get_version_by_number,
)


def promote_version(name: str, version: int) -> str:
    """Give `version` the alias `champion`, and return a message with the rollback command.

    Raises:
        LangCBMError: if there is no such version, or it is corrupt or failed the quality gate.
    """
    with open_store() as store:
        model_version = get_version_by_number(store, name, version)
        manifest = open_model_version(store, model_version).manifest
        label = format_version(manifest.version, manifest.content_hash)
        if manifest.gate_failures:
            raise LangCBMError(
                f"{name}/{version} failed its quality gate, so it cannot be the champion. "
                + " ".join(manifest.gate_failures)
            )
        previous = find_version_by_alias(store, name, CHAMPION_ALIAS)
        store.client.set_registered_model_alias(name, CHAMPION_ALIAS, model_version.version)
    if previous is None:
        return f"{label} is now the champion. There was none before."
    if int(previous.version) == version:
        return f"{label} was already the champion."
    previous_hash = previous.tags.get(CONTENT_HASH_TAG, "unknown")
    return (
        f"{label} is now the champion, in place of "
        f"{format_version(f'version {previous.version}', previous_hash)}. "
        f"To roll back: {format_promote_command(name, previous.version)}"
    )


def format_promote_command(name: str, version: int | str) -> str:
    # Without `--`, a name that starts with a hyphen would be parsed as an option.
    separator = ["--"] if name.startswith("-") else []
    return shlex.join(["langcbm", "promote", *separator, name, str(version)])
