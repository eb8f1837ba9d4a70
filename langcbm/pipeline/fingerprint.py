"""Hashes that decide what reruns: of the code that a stage runs, and of a training run's inputs.

A code fingerprint covers the syntax tree, without docstrings, of every LangCBM module that is
imported directly or transitively, and the data files beside those modules. Comments, formatting and
the Python version do not affect it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import TYPE_CHECKING

from langcbm.hashing import hash_directory, hash_file, hash_text
from langcbm.vlm.settings import list_model_files

if TYPE_CHECKING:
    from langcbm.concepts.schema import Schema
    from langcbm.data.examples import Example
    from langcbm.data.targets import Target
    from langcbm.training.grpo.train import GrpoRunConfig
    from langcbm.training.sft.config import SftRunConfig

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# These dispatch stages, name paths or record results, and change no stage's output.
_BOOKKEEPING_MODULES = (
    "langcbm.project",
    "langcbm.pipeline.fingerprint",
    "langcbm.pipeline.paths",
    "langcbm.pipeline.tracking",
    "langcbm.scoring.registry",
)
# Every stage imports a top-level module, but only this one reads the top-level data files.
_TOP_LEVEL_DATA_READER = "langcbm.reporting"
_LANGUAGE_MODEL_SETTINGS = {
    "layout",
    "description_share",
    "language_images",
    "probe_share",
    "language_learning_rate",
}


@dataclass(frozen=True)
class _CodeSummary:
    syntax_hash: str
    imports: frozenset[str]
    """Absolute dotted names. Each is a module, or a name inside one."""


def compute_module_fingerprint(*modules: str, excluded_packages: tuple[str, ...] = ()) -> str:
    """Hash LangCBM's `modules` and their imports, except imports of `excluded_packages`."""
    for module in modules:
        if module not in _index_modules(_PACKAGE_DIRECTORY):
            raise ModuleNotFoundError(f"there is no module {module}")
    return _hash_code(_CodeSummary("", frozenset(modules)), excluded_packages)


def compute_script_fingerprint(script: Path) -> str:
    """Hash a project's `script` and the LangCBM modules that it imports."""
    try:
        summary = _summarize_source(script.read_bytes(), "")
    except (SyntaxError, ImportError):  # Python reports it if the script is ever run
        return hash_file(script)
    return _hash_code(summary)


def compute_function_fingerprint(function: Callable[..., object]) -> str:
    """Hash `function`, the top-level names of its module that it uses, and what those import."""
    path = _get_module_path(function.__module__)
    definitions = _index_definitions(path.read_bytes())
    used: dict[str, ast.stmt] = {}
    pending = [function.__name__]
    while pending:
        name = pending.pop()
        if name in definitions and name not in used:
            used[name] = definitions[name]
            pending += [node.id for node in ast.walk(used[name]) if isinstance(node, ast.Name)]
    statements = [used[name] for name in sorted(used)]
    return _hash_code(_summarize_statements(statements, _get_package(function.__module__)))


def _hash_code(summary: _CodeSummary, excluded_packages: tuple[str, ...] = ()) -> str:
    """Hash the summarized code, the modules that it reaches and their data files."""
    excluded = tuple(f"{name}." for name in (*_BOOKKEEPING_MODULES, *excluded_packages))
    syntax_hashes: dict[str, str] = {}
    pending, visited = list(summary.imports), set()
    while pending:
        name = pending.pop()
        if name in visited or f"{name}.".startswith(excluded):
            continue
        visited.add(name)
        if (module := _find_module(name)) and module not in syntax_hashes:
            imported = _summarize_source(
                _get_module_path(module).read_bytes(), _get_package(module)
            )
            syntax_hashes[module] = imported.syntax_hash
            pending += imported.imports
    data_directories = {
        _get_module_path(module).parent
        for module in syntax_hashes
        if _get_package(module) != "langcbm" or module == _TOP_LEVEL_DATA_READER
    }
    data_hashes = [
        f"{path.relative_to(_PACKAGE_DIRECTORY).as_posix()} {hash_file(path)}"
        for directory in data_directories
        for path in _iter_data_files(directory)
    ]
    return hash_text(summary.syntax_hash, *sorted(syntax_hashes.values()), *sorted(data_hashes))


def _find_module(name: str) -> str | None:
    """Return the LangCBM module that is `name` or defines it. A package's is its `__init__.py`."""
    modules = _index_modules(_PACKAGE_DIRECTORY)
    return next((module for module in (name, name.rpartition(".")[0]) if module in modules), None)


def _get_module_path(module: str) -> Path:
    return _index_modules(_PACKAGE_DIRECTORY)[module]


def _get_package(module: str) -> str:
    return module if _get_module_path(module).name == "__init__.py" else module.rpartition(".")[0]


@cache
def _index_modules(package_directory: Path) -> dict[str, Path]:
    modules = {}
    for path in package_directory.rglob("*.py"):
        parts = path.relative_to(package_directory).with_suffix("").parts
        modules[".".join(("langcbm", *parts)).removesuffix(".__init__")] = path
    return modules


def _iter_data_files(directory: Path) -> Iterator[Path]:
    """Yield the files that are not code, also from subdirectories that are not packages."""
    for path in directory.iterdir():
        if path.name.startswith((".", "__")) or path.suffix in (".py", ".pyc"):
            continue
        if path.is_file():
            yield path
        # In a wheel, the top level also holds the files that `init` copies into a project.
        elif directory != _PACKAGE_DIRECTORY and not (path / "__init__.py").exists():
            yield from _iter_data_files(path)


@cache
def _summarize_source(source: bytes, package: str) -> _CodeSummary:
    return _summarize_statements(ast.parse(source).body, package)


def _summarize_statements(statements: list[ast.stmt], package: str) -> _CodeSummary:
    imports: set[str] = set()

    def serialize(node: object) -> str:
        """Unlike `ast.dump`, omit empty fields, which new Python versions add."""
        if isinstance(node, list):
            return f"[{','.join(serialize(item) for item in node if not _is_docstring(item))}]"
        if not isinstance(node, ast.AST):
            return ascii(node)
        if isinstance(node, ast.Import):
            imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imports.update(f"{module}.{alias.name}" for alias in node.names)
        fields = (
            f"{name}={serialize(value)}"
            for name, value in ast.iter_fields(node)
            if name != "ctx" and value is not None and value != []
        )
        return f"{type(node).__name__}({','.join(fields)})"

    syntax_hash = hash_text(serialize(statements))
    return _CodeSummary(syntax_hash, frozenset(imports))


def _is_docstring(node: object) -> bool:
    """Whether `node` is a string used as a statement, which includes attribute docstrings."""
    return (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Constant)
        and isinstance(node.value.value, str)
    )


@cache
def _index_definitions(source: bytes) -> dict[str, ast.stmt]:
    """Map each top-level name to the statement that binds it. Imports are split by name."""
    definitions: dict[str, ast.stmt] = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            definitions[statement.name] = statement
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                definitions[node.id] = statement
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    single_import = copy(node)
                    single_import.names = [alias]
                    definitions[alias.asname or alias.name.partition(".")[0]] = single_import
    return definitions


# Computed on import, so that a file edited during a long run is not taken for the code that ran.
_SFT_CODE_HASH = compute_module_fingerprint("langcbm.training.sft.train")
_GRPO_CODE_HASH = compute_module_fingerprint("langcbm.training.grpo.train")


@cache
def hash_local_model(name: str) -> tuple[str, ...]:
    """Hash each file of a model directory, which has no revision. A hub name gives no hashes."""
    return tuple(hash_file(path) for path in list_model_files(Path(name)))


def hash_sft_inputs(
    config: SftRunConfig, schema: Schema, examples: Sequence[Example], targets: Sequence[Target]
) -> str:
    """Hash everything that determines an SFT adapter: neither labels nor the test split do."""
    example_keys = _get_example_keys(examples)
    return hash_text(
        hash_vision_pretraining_inputs(config, schema, examples, targets),
        config.model_dump_json(),
        *list_trained_templates(schema),
        *(target.text for target in targets if target.id in example_keys),
    )


def hash_vision_pretraining_inputs(
    config: SftRunConfig, schema: Schema, examples: Sequence[Example], targets: Sequence[Target]
) -> str:
    """Hash the inputs of the first phase of a `tower_first` run, which reads no text."""
    example_keys = _get_example_keys(examples)
    return hash_text(
        _SFT_CODE_HASH,
        config.model_dump_json(exclude={"vlm": {"prompt"}, "sft": _LANGUAGE_MODEL_SETTINGS}),
        *hash_local_model(config.vlm.base),
        *(repr((name, group.kind, *group.values)) for name, group in schema.groups.items()),
        *map(repr, example_keys.items()),
        *(repr((target.id, target.epoch)) for target in targets if target.id in example_keys),
    )


def hash_grpo_inputs(
    config: GrpoRunConfig,
    schema: Schema,
    examples: Sequence[Example],
    initial_adapter: Path | None,
) -> str:
    """Hash everything that determines a GRPO adapter. Only the training split counts."""
    uses_judge = config.grpo.reward == "judge"
    training_keys = _get_example_keys(example for example in examples if example.split == "train")
    return hash_text(
        _GRPO_CODE_HASH,
        config.model_dump_json(exclude={"judge": {"concurrency"} if uses_judge else True}),
        *hash_local_model(config.vlm.base),
        *(hash_local_model(config.judge.model) if uses_judge else ()),
        schema.model_dump_json(),
        *map(repr, training_keys.items()),
        hash_directory(initial_adapter) if initial_adapter else "",
    )


def list_trained_templates(schema: Schema) -> list[str]:
    """Return the parts of `schema` that SFT reads, so that a new synonym does not repeat SFT."""
    return [
        schema.format_prefix([]),
        *(group.kind for group in schema.groups.values()),
        *(f"{concept.name} {concept.sentence}" for concept in schema.concepts),
    ]


def _get_example_keys(examples: Iterable[Example]) -> dict[str, object]:
    """Map the id of each example outside the test split to the fields that training reads."""
    return {
        example.id: (
            example.pixel_hash,
            example.split,
            example.confirmed,
            sorted(example.annotation.items()),
        )
        for example in examples
        if example.split != "test"
    }
