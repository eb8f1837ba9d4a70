"""Compose and edit the text of a project's settings files, keeping their comments.

`langcbm.serialization.read_params` reads the result. An edit here moves or inserts whole lines, and
is applied only if every setting resolves to the same value afterwards. YAML that does not allow
that, such as an anchor that two sections use, is left as it is, and still works.
"""

import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap

from langcbm.errors import LangCBMError
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.serialization import PARAMS_PATH, STUDY_PARAMS_PATH, STUDY_SECTIONS, resolve_params

_TOP_LEVEL_KEY = re.compile(r"\n+((?:#.*\n)*\w)")
# A key at column 0, with the comments directly above it and the indented lines below it.
_BLOCK = re.compile(r"^(?:#.*\n)*(\w+):.*\n(?:(?:#.*\n|[ \t]*\n)*[ \t]+\S.*\n)*", re.MULTILINE)
_INDENTATION = re.compile(r"^ +(?=\w)", re.MULTILINE)


def merge_params(layers: Sequence[Path], overrides: Mapping[str, Any]) -> str:
    """Merge each file over those before it, and then `overrides`, key by key.

    A `data` section that names its source replaces the whole section.
    """
    yaml = YAML()
    yaml.width = 1000
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    params, *later_layers = map(yaml.load, layers)
    for layer in later_layers:
        if "source" in layer.get("data", {}):
            params["data"] = layer.pop("data")
        _merge_mapping(params, layer)
    _merge_mapping(params, overrides)
    stream = io.StringIO()
    yaml.dump(params, stream)
    # ruamel attaches a blank line to the key before it, so merging misplaces blank lines.
    compact = re.sub(r"\n\n+(?= )", "\n", re.sub(r"(?<=\S)  +# ", " # ", stream.getvalue()))
    return _TOP_LEVEL_KEY.sub(r"\n\n\1", compact).rstrip() + "\n"


def _merge_mapping(params: CommentedMap, overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(params.get(key), Mapping):
            _merge_mapping(params[key], value)
            continue
        params[key] = value
        comments = overrides.ca.items.get(key) if isinstance(overrides, CommentedMap) else None
        if comments and comments[2] and comments[2].value.strip():
            params.ca.items[key] = comments


@dataclass(frozen=True)
class ParamsFiles:
    """The text of params.yaml and of pipelines/studies/params.yaml, which may be empty."""

    main: str
    studies: str = ""

    def move_study_sections(self) -> tuple[Self, list[str]]:
        """Return the files with the studies' sections in `studies`, and the sections that moved."""
        files, moved_sections = self, []
        for section, block in _split_blocks(self.main).items():
            if section not in STUDY_SECTIONS:
                continue
            main = re.sub(rf"(?m)^\n?{re.escape(block)}", "", _end_line(files.main), count=1)
            # After an interrupted upgrade, the section is in both files.
            is_copied = section in _split_blocks(files.studies)
            studies = files.studies if is_copied else _append_study_block(files.studies, block)
            if files._resolves_like(edited := replace(files, main=main, studies=studies)):
                files = edited
                moved_sections.append(section)
        return files, moved_sections

    def add_absent_settings(self) -> tuple[Self, list[str]]:
        """Return the files with absent settings written out as defaults, and their names."""
        files, added_names, resolved = self, [], self._resolve()
        defaults = _read_shipped_text(PARAMS_PATH) + _read_shipped_text(STUDY_PARAMS_PATH)
        for section, default_block in _split_blocks(defaults).items():
            if section not in resolved:
                continue
            is_study = section in STUDY_SECTIONS and section not in _load_text(files.main)
            text = _end_line(files.studies if is_study else files.main)
            block = _split_blocks(text).get(section)
            if block is None:
                names = [section]
                append_block = _append_study_block if is_study else _append_block
                text = append_block(text, default_block)
            else:
                settings = _find_absent_settings(block, default_block, resolved[section])
                names = [f"{section}.{key}" for key in settings]
                text = text.replace(block, block + "".join(settings.values()), 1)
            edited = replace(files, studies=text) if is_study else replace(files, main=text)
            if names and files._resolves_like(edited):
                files = edited
                added_names += names
        return files, added_names

    def _resolves_like(self, other: Self) -> bool:
        try:
            return self._resolve() == other._resolve()
        except (YAMLError, LangCBMError):
            return False

    def _resolve(self) -> dict[str, Any]:
        return resolve_params(_load_text(self.main), _load_text(self.studies))


def _find_absent_settings(block: str, default_block: str, resolved: object) -> dict[str, str]:
    """Return the lines of each default that applies and that `block` lacks, indented like it."""
    indentation = _INDENTATION.search(block)
    if indentation is None or not isinstance(resolved, Mapping):
        return {}
    keys = _split_settings(block)
    return {
        key: textwrap.indent(lines, indentation[0])
        for key, lines in _split_settings(default_block).items()
        if key in resolved and key not in keys
    }


def _split_settings(block: str) -> dict[str, str]:
    indented_lines = [line for line in block.splitlines(keepends=True) if line.startswith(" ")]
    return _split_blocks(textwrap.dedent("".join(indented_lines)))


def _split_blocks(text: str) -> dict[str, str]:
    return {match[1]: match[0] for match in _BLOCK.finditer(_end_line(text))}


def _append_block(text: str, block: str) -> str:
    return f"{_end_line(text)}\n{block}"


def _append_study_block(text: str, block: str) -> str:
    header = _read_shipped_text(STUDY_PARAMS_PATH).partition("\n\n")[0]
    return _append_block(text or header, block)


def _end_line(text: str) -> str:
    return text if not text or text.endswith("\n") else f"{text}\n"


def _load_text(text: str) -> dict[str, Any]:
    return YAML(typ="safe", pure=True).load(text) or {}


def _read_shipped_text(path: Path) -> str:
    return (PACKAGE_DATA_DIRECTORY / path).read_text(encoding="utf-8")
