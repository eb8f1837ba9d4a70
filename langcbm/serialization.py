"""Read YAML and JSON files, and a project's settings, into validated objects."""

from collections.abc import Mapping
from copy import deepcopy
from difflib import get_close_matches
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import Composer, ComposerError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from langcbm.errors import LangCBMError
from langcbm.files import PACKAGE_DATA_DIRECTORY

PARAMS_PATH = Path("params.yaml")
STUDY_PARAMS_PATH = Path("pipelines/studies/params.yaml")
STUDY_SECTIONS = ("baselines", "clip", "studies")

MAX_YAML_DEPTH = 50
MAX_ALIAS_CHARACTERS = 1_000_000
"""The most text that the aliases of one YAML file may expand to."""

_MAX_JSON_DEPTH = 200  # fixed in pydantic's parser
_MAX_REPORTED_PROBLEMS = 20
_MODEL_NAME_KEYS = {"base", "encoder", "model"}


class StrictModel(BaseModel):
    """An immutable object read from a file, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def parse(cls, content: object, location: object) -> Self:
        """Validate `content`; an error names `location`, the key and the invalid value."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise LangCBMError(f"{location}: {_format_problems(error)}") from error

    @classmethod
    def from_params(cls, section: str, path: Path = PARAMS_PATH) -> Self:
        """Read one section of the settings of the project whose params.yaml is `path`.

        An absent setting, or an absent section, takes its default.
        """
        source = path.parent / STUDY_PARAMS_PATH if section in STUDY_SECTIONS else path
        return cls.parse(read_params(path).get(section), f"{source}, section `{section}`")

    @classmethod
    def read_json(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise LangCBMError(f"Cannot read {path}: {error}") from error
        except ValidationError as error:
            raise LangCBMError(f"Cannot read {path}: {_format_problems(error)}") from error

    def write_json(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_params(path: Path = PARAMS_PATH) -> dict[str, Any]:
    """Return every section of a project's settings, the studies' included, with defaults applied.

    Raises:
        LangCBMError: if a file cannot be read, or a section's name is misspelled.
    """
    study_path = path.parent / STUDY_PARAMS_PATH
    return resolve_params(read_yaml(path), read_yaml(study_path) if study_path.exists() else {})


def resolve_params(params: Mapping[str, Any], study_params: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `params` over `study_params`, and those over the defaults in the shipped files."""
    overrides, defaults = _merge_settings(study_params, params), deepcopy(_read_default_params())
    # An unknown section may belong to a stage that the user added. One that resembles an absent
    # section is a typo, which would otherwise discard its settings silently.
    for section in overrides.keys() - defaults.keys():
        if matches := get_close_matches(str(section), defaults.keys() - overrides.keys(), 1, 0.75):
            raise LangCBMError(
                f"{PARAMS_PATH}: unknown section `{section}`. Did you mean `{matches[0]}`?"
            )
    # The shipped `name` and `data` describe the lines dataset, and are no defaults for another.
    del defaults["name"]
    data = overrides.get("data")
    if not isinstance(data, Mapping) or data.get("source") != defaults["data"]["source"]:
        del defaults["data"]
    return _merge_settings(defaults, overrides)


@cache
def _read_default_params() -> dict[str, Any]:
    main_params = read_yaml(PACKAGE_DATA_DIRECTORY / PARAMS_PATH)
    return main_params | read_yaml(PACKAGE_DATA_DIRECTORY / STUDY_PARAMS_PATH)


def _merge_settings(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(defaults)
    if any(
        overrides.get(key, defaults[key]) != defaults[key]
        for key in _MODEL_NAME_KEYS & defaults.keys()
    ):
        merged.pop("revision", None)  # a commit of the default model
    for key, value in overrides.items():
        # A section with no settings under it is read as null.
        if isinstance(defaults.get(key), Mapping) and isinstance(value, Mapping | None):
            merged[key] = _merge_settings(defaults[key], value or {})
        else:
            merged[key] = value
    return merged


def read_yaml(path: Path, *, as_text: bool = False) -> dict[str, Any]:
    """Read YAML 1.2, as DVC does. With `as_text`, `007`, `1.0` and `true` stay as typed."""
    yaml = YAML(typ="base" if as_text else "safe", pure=True)
    yaml.Composer = _BoundedComposer
    try:
        content = yaml.load(path.read_bytes())
    except ReaderError as error:
        raise LangCBMError(f"Cannot read {path}: {error}\nSave it as UTF-8 text.") from error
    # ruamel raises the last three for an invalid date, a nested key and an unknown YAML version.
    except (OSError, YAMLError, ValueError, TypeError, AssertionError) as error:
        raise LangCBMError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise LangCBMError(f"{path} must hold `key: value` lines.")
    return content


class _BoundedComposer(Composer):
    """Rejects a document that is too deep or too large with its aliases expanded.

    Each node is measured once, so the expansion itself is never built.
    """

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self._level = self._alias_characters = 0
        # The expanded height and character count of each complete node, by `id`.
        self._heights: dict[int, int] = {}
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        self._level += 1
        self._check_depth(self._level, event)
        node = super().compose_node(parent, index)
        self._level -= 1
        if not isinstance(event, AliasEvent):
            self._measure_node(node)
            return node
        if id(node) not in self._sizes:
            self._raise_error(f"the alias *{event.anchor} is inside its own anchor", event)
        self._check_depth(self._level + self._heights[id(node)], event)
        self._alias_characters += self._sizes[id(node)]
        if self._alias_characters > MAX_ALIAS_CHARACTERS:
            self._raise_error(
                f"aliases expand to over the limit of {MAX_ALIAS_CHARACTERS:,} characters", event
            )
        return node

    def _measure_node(self, node: Node) -> None:
        if isinstance(node, ScalarNode):
            self._heights[id(node)], self._sizes[id(node)] = 1, 1 + len(node.value)
            return
        children = list(chain(*node.value)) if isinstance(node, MappingNode) else node.value
        self._heights[id(node)] = 1 + max((self._heights[id(c)] for c in children), default=0)
        self._sizes[id(node)] = 1 + sum(self._sizes[id(child)] for child in children)

    def _check_depth(self, depth: int, event: Any) -> None:
        if depth > MAX_YAML_DEPTH:
            self._raise_error(f"nesting is deeper than the limit of {MAX_YAML_DEPTH} levels", event)

    def _raise_error(self, problem: str, event: Any) -> NoReturn:
        raise ComposerError(problem=f"line {event.start_mark.line + 1}: {problem}.")


def _format_problems(error: ValidationError) -> str:
    problems = [_format_problem(problem) for problem in error.errors()[:_MAX_REPORTED_PROBLEMS]]
    omitted_count = error.error_count() - len(problems)
    return "; ".join([*problems, f"and {omitted_count:,} more"] if omitted_count else problems)


def _format_problem(problem: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = "unknown key"
    elif problem["type"] == "json_invalid":
        message = message.replace("recursion limit", f"nesting limit of {_MAX_JSON_DEPTH} levels")
    elif isinstance(problem["input"], str | int | float):
        message += f" (got {problem['input']!r:.200})"
    return f"{key}: {message}" if key else message
