"""The concept schema (`concepts.yaml`): the groups, their values, and each value's sentence.

It also defines the two representations of an image's concepts: `Annotation`, by group name, and
`ConceptMatrix`, with one column per value in schema order.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, field_validator, model_validator

from langcbm.concepts.statements import normalize_statement, split_list, split_sentences
from langcbm.errors import LangCBMError, format_list
from langcbm.serialization import StrictModel, read_yaml

ConceptValue = str | tuple[str, ...]
"""A group's value. An any-of group has a tuple of values, and `()` means "none of these"."""

Annotation = Mapping[str, ConceptValue]
"""Values by group name. A group whose value is unknown has no key."""

ConceptMatrix = NDArray[np.float32]
"""Shape (rows, values). NaN fills the columns of a group that is unknown."""

_Item = TypeVar("_Item")

_YAML_NULLS = (None, "", "null", "~")  # the file is read as text, so YAML nulls are strings
_OptionalText = Annotated[str | None, BeforeValidator(lambda t: None if t in _YAML_NULLS else t)]


@dataclass(frozen=True, slots=True)
class Concept:
    """One value of one group. `value` is None for an any-of group's "none"."""

    group: str
    value: str | None
    sentence: str
    alternatives: tuple[str, ...] = ()
    """Other sentences that the extractor accepts for this concept."""
    literal: str | None = None
    """The template filled with the value's name, also accepted unless it is ambiguous."""

    @property
    def name(self) -> str:
        return f"{self.group}={self.value or ''}"


class ValueDefinition(StrictModel):
    """The text for one value. Its key in the schema is the cell value in the user's table."""

    word: _OptionalText = None
    sentence: _OptionalText = None
    synonyms: tuple[str, ...] = ()


class Group(StrictModel):
    """One attribute of an image. In a yes-no group, the first value is the positive one."""

    kind: Literal["one-of", "any-of", "yes-no"] = "one-of"
    template: _OptionalText = None
    values: dict[str, ValueDefinition] = Field(min_length=1)
    none: _OptionalText = None
    subjects: tuple[str, ...] = ()
    """Synonyms for the subject of the sentences, such as "beak" for "bill"."""
    phrasings: tuple[str, ...] = ()
    """Other templates, for the distilled extractor and the judge. The VLM never trains on them."""

    @field_validator("values", mode="before")
    @classmethod
    def _accept_bare_names(cls, values: Any) -> Any:
        if isinstance(values, list):
            if len(set(map(str, values))) < len(values):
                raise ValueError(f"a value is listed twice in [{format_list(values)}]")
            return {str(name): {} for name in values}
        if isinstance(values, dict):
            return {name: {} if value in _YAML_NULLS else value for name, value in values.items()}
        return values

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        for template in (self.template, *self.phrasings):
            if template is not None and template.count("{value}") != 1:
                raise ValueError(f"the template {template!r} must contain {{value}} exactly once")
        if self.kind == "yes-no" and len(self.values) != 2:
            raise ValueError(
                "a yes-no group has two values: the positive one, then the negative one"
            )
        if self.kind == "one-of" and len(self.values) < 2:
            raise ValueError("a one-of group needs at least two values")
        if self.is_multi_label != (self.none is not None):
            raise ValueError("an any-of group, and no other kind, needs a `none` sentence")
        for name, value in self.values.items():
            if not name.strip():
                raise ValueError("a value's name is blank")
            if self.template is None and value.sentence is None:
                raise ValueError(f"`{name}` needs a `sentence`, or the group a `template`")
        return self

    @property
    def is_multi_label(self) -> bool:
        """Whether the values are independent (any-of), and not mutually exclusive."""
        return self.kind == "any-of"

    def split_decisions(self, items: Sequence[_Item]) -> list[Sequence[_Item]]:
        """Partition per-value `items` into the group's independent decisions.

        An any-of group has one binary decision per value. Any other group is a single decision.
        """
        return [[item] for item in items] if self.is_multi_label else [items]

    def compare_values(self, predicted: ConceptValue | None, expected: ConceptValue) -> list[bool]:
        """Return whether each decision is correct. All are incorrect if `predicted` is None."""
        pairs = list(zip(self.encode_value(predicted), self.encode_value(expected), strict=True))
        return [
            predicted is not None and all(left == right for left, right in decision)
            for decision in self.split_decisions(pairs)
        ]

    def encode_value(self, value: ConceptValue | None) -> list[bool]:
        """Return the one-hot or multi-hot encoding of `value`; all False for None."""
        selected = () if value is None else to_value_tuple(value)
        return [name in selected for name in self.values]

    def select_value(self, scores: Mapping[str, float], threshold: float) -> ConceptValue:
        """Return the argmax of `scores`, or in an any-of group every value above `threshold`.

        `threshold` is 0 for logits and 0.5 for probabilities.
        """
        if self.is_multi_label:
            return tuple(name for name, score in scores.items() if score > threshold)
        return max(scores, key=scores.__getitem__)

    def compute_probabilities(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        """Apply a softmax over the last axis, or in an any-of group an elementwise sigmoid."""
        if self.is_multi_label:
            return sigmoid(logits)
        exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))

    def expand_outcomes(self, probabilities: NDArray[Any]) -> NDArray[Any]:
        """Convert (rows, values) probabilities or indicators to one column per outcome.

        An any-of group gains as many columns again, `1 - probabilities`, for "absent".
        """
        if self.is_multi_label:
            return np.hstack([probabilities, 1 - probabilities])
        return probabilities

    def build_concepts(self, group: str) -> tuple[Concept, ...]:
        """Return one concept per value, followed by an any-of group's "none"."""
        concepts = []
        for name, value in self.values.items():
            sentence = value.sentence or self._fill_template(value.word or name)
            # A synonym is a word for the template, or a sentence if it ends in a full stop.
            alternatives = tuple(
                s if s.endswith(".") else self._fill_template(s) for s in value.synonyms
            )
            literal = self._fill_template(name) if self.template else None
            concepts.append(Concept(group, name, sentence, alternatives, literal))
        if self.none is not None:
            concepts.append(Concept(group, None, self.none))
        return tuple(concepts)

    def _fill_template(self, word: str) -> str:
        return (self.template or "{value}").replace("{value}", word)


class Schema(StrictModel):
    """All groups. With `list_lead`, a description is one list: `<lead> a, not b, c.`"""

    version: Literal["1"] = "1"
    list_lead: _OptionalText = None
    groups: dict[str, Group] = Field(min_length=1)
    unrelated: tuple[str, ...] = ()
    """Other objects in the images, which the distilled extractor must not match to a subject."""

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.parse(read_yaml(path, as_text=True), path)

    @model_validator(mode="after")
    def _check_sentences(self) -> Self:
        concepts_by_sentence: dict[str, Concept] = {}
        for concept in self.concepts:
            if self.list_lead is None and not concept.sentence.endswith("."):
                raise ValueError(f"{concept.name}: {concept.sentence!r} must end in a full stop")
            for sentence in (concept.sentence, *concept.alternatives):
                if len(self.split_statements(sentence)) != 1:
                    raise ValueError(f"{concept.name}: {sentence!r} must be a single statement")
                first = concepts_by_sentence.setdefault(normalize_statement(sentence), concept)
                if first != concept:
                    raise ValueError(
                        f"{first.name} and {concept.name} share the sentence {sentence!r}"
                    )
        return self

    @cached_property
    def concepts_by_group(self) -> dict[str, tuple[Concept, ...]]:
        return {name: group.build_concepts(name) for name, group in self.groups.items()}

    @cached_property
    def concepts(self) -> tuple[Concept, ...]:
        return tuple(concept for group in self.concepts_by_group.values() for concept in group)

    def parse_value(self, group: str, raw_value: str | Iterable[str]) -> ConceptValue:
        """Validate `raw_value` for `group`. An any-of group's values are put in schema order.

        Raises:
            LangCBMError: for an unknown group or value, or the wrong number of values.
        """
        if group not in self.groups:
            raise LangCBMError(
                f"There is no group {group!r}. Groups: {format_list(self.groups, 40)}."
            )
        values = self.groups[group].values
        is_collection = isinstance(raw_value, Iterable) and not isinstance(raw_value, str)
        names = [str(value) for value in raw_value] if is_collection else [str(raw_value)]
        for value in names:
            if value not in values:
                raise LangCBMError(
                    f"{group} has no value {value!r}. Values: {format_list(values, 40)}."
                )
        selected = tuple(value for value in values if value in names)
        if self.groups[group].is_multi_label:
            return selected
        if len(selected) != 1:
            raise LangCBMError(f"{group} takes exactly one value, not [{format_list(names)}].")
        return selected[0]

    def get_stated_concepts(self, annotation: Annotation) -> list[Concept]:
        """Return the concepts that are true in `annotation`, in schema order."""
        return [
            concept
            for group, concepts in self.concepts_by_group.items()
            if group in annotation
            for concept in concepts
            if concept.value in (to_value_tuple(annotation[group]) or (None,))
        ]

    def format_description(self, annotation: Annotation) -> str:
        """Return the description of `annotation`, in schema order."""
        return self.join_statements(
            [concept.sentence for concept in self.get_stated_concepts(annotation)]
        )

    def join_statements(self, statements: Sequence[str]) -> str:
        if self.list_lead is None or not statements:
            return " ".join(statements)
        return f"{self.list_lead} {', '.join(statements)}."

    def format_prefix(self, statements: Sequence[str]) -> str:
        """Return the prefix of a description that starts with `statements` and continues."""
        if self.list_lead is None:
            return " ".join(statements)
        return " ".join([self.list_lead, *(f"{statement}," for statement in statements)])

    def split_statements(self, description: str) -> list[str]:
        if self.list_lead is None:
            return split_sentences(description)
        return split_list(description, self.list_lead)


def sigmoid(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return 1 / (1 + exp(-logits)), without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def to_value_tuple(value: ConceptValue) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def encode_concept_labels(annotations: Sequence[Annotation], schema: Schema) -> ConceptMatrix:
    """Return 1 where a value is present, 0 where it is absent, and NaN in an unknown group."""
    rows = [
        [
            float(is_present) if name in annotation else np.nan
            for name, group in schema.groups.items()
            for is_present in group.encode_value(annotation.get(name))
        ]
        for annotation in annotations
    ]
    return np.array(rows, np.float32).reshape(len(rows), len(get_concept_columns(schema)))


def get_concept_columns(schema: Schema) -> list[str]:
    """Return the name of each column of a `ConceptMatrix`, as `group=value`."""
    return [concept.name for concept in schema.concepts if concept.value is not None]


def get_group_slices(schema: Schema) -> dict[str, slice]:
    """Return each group's columns in a `ConceptMatrix`."""
    slices, start = {}, 0
    for name, group in schema.groups.items():
        slices[name] = slice(start, start := start + len(group.values))
    return slices
