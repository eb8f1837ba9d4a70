"""The extractor: from a description to a value for each concept group.

Statements are matched exactly by an ONNX lookup table. Those that remain go to a free-form
matcher, either the distilled encoder or the judge, if the model has one.
"""

import shutil
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from threading import Lock
from typing import Literal

import numpy as np

from langcbm.bottleneck.distilled import DistilledMatcher
from langcbm.bottleneck.judge.hypotheses import MAX_STATEMENT_LENGTH
from langcbm.bottleneck.judge.judge import UncachedJudge
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.bottleneck.onnx_session import OnnxSession
from langcbm.concepts.claims import Claim, ClaimResolver, Claims, Extraction, StatementMatcher
from langcbm.concepts.schema import Schema
from langcbm.concepts.statements import normalize_statement
from langcbm.errors import LangCBMError
from langcbm.serialization import StrictModel
from langcbm.vlm.settings import list_model_files

EXTRACTOR_FILENAME = "extractor.onnx"
EXTRACTOR_CONFIG_FILENAME = "extractor.json"
_JUDGE_DIRECTORY_NAME = "judge"
MATCH_CACHE_SIZE = 20_000


class Extractor:
    """Matches whole statements, so that "blue" never matches inside "light blue".

    Statements with no exact match go to `free_form`, if it is given.
    """

    def __init__(
        self, graph: bytes, schema: Schema, free_form: StatementMatcher | None = None
    ) -> None:
        self._session = OnnxSession(graph)
        self._schema = schema
        self._free_form = free_form
        self._resolver = ClaimResolver(schema)
        by_name = {concept.name: concept for concept in schema.concepts}
        self._concepts = [by_name[name] for name in self._session.get_metadata_list("concepts")]

    def extract(self, descriptions: Sequence[str]) -> list[Extraction]:
        statements_by_text = {text: self._schema.split_statements(text) for text in descriptions}
        claims = self.match_statements(list(dict.fromkeys(chain(*statements_by_text.values()))))
        extractions = dict(
            zip(
                statements_by_text,
                self._resolver.resolve(statements_by_text.values(), claims),
                strict=True,
            )
        )
        return [extractions[text] for text in descriptions]

    def match_statements(self, statements: Sequence[str]) -> Claims:
        texts = np.array([normalize_statement(statement) for statement in statements], dtype=object)
        indices, affirmed = self._session.run(None, {"statement": texts})
        matched = {
            statement: ((self._concepts[index], is_affirmed),)
            for statement, index, is_affirmed in zip(
                statements, indices.tolist(), affirmed.tolist(), strict=True
            )
            if index >= 0
        }
        unmatched = [statement for statement in statements if statement not in matched]
        if unmatched and self._free_form:
            return {**self._free_form.match_statements(unmatched), **matched}
        return matched


def open_extractor(directory: Path, schema: Schema) -> Extractor:
    """Load the extractor from the `distil` stage's output directory, or from a model directory."""
    free_form = (
        FreeFormMatcher(directory, schema)
        if (directory / EXTRACTOR_CONFIG_FILENAME).exists()
        else None
    )
    return Extractor((directory / EXTRACTOR_FILENAME).read_bytes(), schema, free_form)


class DistilledMatcherConfig(StrictModel):
    threshold: float


class FreeFormConfig(StrictModel):
    """`extractor.json`, which is absent if the extractor only matches exactly."""

    version: Literal[1] = 1
    placer: DistilledMatcherConfig | JudgeSettings

    def load_matcher(self, directory: Path, schema: Schema) -> StatementMatcher:
        if isinstance(self.placer, DistilledMatcherConfig):
            return DistilledMatcher(directory, schema, self.placer.threshold)
        settings = self.placer
        if (directory / _JUDGE_DIRECTORY_NAME).is_dir():
            settings = settings.model_copy(update={"model": str(directory / _JUDGE_DIRECTORY_NAME)})
        return UncachedJudge(settings, schema, {})


class FreeFormMatcher:
    """Wraps the configured matcher with lazy loading, an LRU cache and a lock."""

    def __init__(self, directory: Path, schema: Schema) -> None:
        self._config = FreeFormConfig.read_json(directory / EXTRACTOR_CONFIG_FILENAME)
        self._directory, self._schema = directory, schema
        self._matcher: StatementMatcher | None = None
        self._lock = Lock()
        self._match_cached = lru_cache(MATCH_CACHE_SIZE)(self._match_statement)

    def match_statements(self, statements: Sequence[str]) -> Claims:
        return {s: self._match_cached(s) for s in statements if len(s) <= MAX_STATEMENT_LENGTH}

    def _match_statement(self, statement: str) -> tuple[Claim, ...]:
        with self._lock:
            self._matcher = self._matcher or self._config.load_matcher(
                self._directory, self._schema
            )
            return self._matcher.match_statements([statement]).get(statement, ())


def read_judge_settings(directory: Path) -> JudgeSettings | None:
    """Return the settings of the judge that the extractor in `directory` uses, if any."""
    if not (directory / EXTRACTOR_CONFIG_FILENAME).exists():
        return None
    matcher = FreeFormConfig.read_json(directory / EXTRACTOR_CONFIG_FILENAME).placer
    return matcher if isinstance(matcher, JudgeSettings) else None


def copy_judge(model_directory: Path) -> None:
    """Copy the extractor's judge into `model_directory`, unless it is remote or already there."""
    judge = read_judge_settings(model_directory)
    if judge is None or judge.url is not None or (model_directory / _JUDGE_DIRECTORY_NAME).is_dir():
        return
    files = list_model_files(judge.resolve_directory())
    if not any(file.suffix == ".safetensors" for file in files):
        raise LangCBMError(f"The judge {judge.model} has no safetensors weights to copy.")
    (model_directory / _JUDGE_DIRECTORY_NAME).mkdir()
    for file in files:
        shutil.copyfile(file, model_directory / _JUDGE_DIRECTORY_NAME / file.name)
