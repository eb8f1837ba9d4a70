"""Resolves the claims of a description's statements into one value per concept group."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Protocol

from langcbm.concepts.schema import Annotation, Concept, ConceptValue, Group, Schema
from langcbm.concepts.statements import normalize_statement

Claim = tuple[Concept, bool]
"""A concept, and whether a statement affirms it (True) or denies it (False)."""

Claims = Mapping[str, tuple[Claim, ...]]
"""Claims by statement. An unmatched statement has an empty tuple or no key."""

_RESOLUTION_CACHE_SIZE = 1 << 14


class StatementMatcher(Protocol):
    """Maps statements to the concepts that they affirm or deny."""

    def match_statements(self, statements: Sequence[str]) -> Claims: ...


@dataclass(frozen=True, slots=True)
class Extraction:
    """The concepts extracted from one description.

    Each group is in exactly one of `concepts`, `unanswered` and `contradicted`. `unmatched` lists
    the statements that made no claim.
    """

    concepts: Annotation
    unanswered: tuple[str, ...]
    contradicted: tuple[str, ...]
    unmatched: tuple[str, ...]


class ClaimResolver:
    """Encodes each set of claims as a bitmask, so that a group's resolution can be cached."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        claims = product((concept.name for concept in schema.concepts), (True, False))
        self._claim_bits = {claim: 1 << index for index, claim in enumerate(claims)}
        self._group_masks = {
            name: self._encode_claims(product(concepts, (True, False)))
            for name, concepts in schema.concepts_by_group.items()
        }
        self._resolve_group_cached = lru_cache(_RESOLUTION_CACHE_SIZE)(self._resolve_group)

    def resolve(self, descriptions: Iterable[Sequence[str]], claims: Claims) -> list[Extraction]:
        """Return one `Extraction` per description. A description is a sequence of statements."""
        masks = {
            statement: self._encode_claims(statement_claims)
            for statement, statement_claims in claims.items()
            if statement_claims
        }
        return [self._resolve_description(statements, masks) for statements in descriptions]

    def _encode_claims(self, claims: Iterable[Claim]) -> int:
        return sum({self._claim_bits[concept.name, is_affirmed] for concept, is_affirmed in claims})

    def _resolve_description(
        self, statements: Sequence[str], masks: Mapping[str, int]
    ) -> Extraction:
        description_mask, unmatched = 0, []
        for statement in statements:
            if statement in masks:
                description_mask |= masks[statement]
            else:
                unmatched.append(statement)
        concepts, unanswered, contradicted = {}, [], []
        for name, group_mask in self._group_masks.items():
            value, has_conflict = self._resolve_group_cached(name, description_mask & group_mask)
            if has_conflict:
                contradicted.append(name)
            elif value is None or (
                unmatched and _has_unknown_value(self._schema.groups[name], unmatched)
            ):
                unanswered.append(name)
            else:
                concepts[name] = value
        return Extraction(concepts, tuple(unanswered), tuple(contradicted), tuple(unmatched))

    def _resolve_group(self, name: str, mask: int) -> tuple[ConceptValue | None, bool]:
        """Return the value of group `name`, and whether the claims in `mask` conflict."""
        group, concepts = self._schema.groups[name], self._schema.concepts_by_group[name]
        affirmed, denied = (
            {c.value for c in concepts if mask & self._claim_bits[c.name, is_affirmed]}
            for is_affirmed in (True, False)
        )
        return _infer_value(group, affirmed, denied), _has_conflict(group, affirmed, denied)


def is_contradictory(schema: Schema, claims: Iterable[Claim]) -> bool:
    """Return whether `claims` contradict each other in any group."""
    (extraction,) = ClaimResolver(schema).resolve([[""]], {"": tuple(claims)})
    return bool(extraction.contradicted)


def _infer_value(
    group: Group, affirmed: set[str | None], denied: set[str | None]
) -> ConceptValue | None:
    """Return the affirmed values, else the only value that the denials leave, else None."""
    remaining = [value for value in group.values if value not in denied]
    if group.is_multi_label:
        selected = tuple(value for value in remaining if value in affirmed)
        return selected if affirmed or not remaining else None
    if affirmed:
        return next(iter(affirmed))
    return remaining[0] if len(remaining) == 1 else None


def _has_conflict(group: Group, affirmed: set[str | None], denied: set[str | None]) -> bool:
    is_exclusive = not group.is_multi_label or None in affirmed
    concept_count = len(group.values) + (group.none is not None)
    return (
        bool(affirmed & denied)
        or (is_exclusive and len(affirmed) > 1)
        or len(denied) == concept_count
    )


def _has_unknown_value(group: Group, unmatched: Sequence[str]) -> bool:
    """Return whether an `unmatched` statement fits the template of an any-of `group`.

    Without this check, a misspelled value would count as absent.
    """
    if not group.is_multi_label or group.template is None:
        return False
    prefix, _, suffix = normalize_statement(group.template).partition("{value}")
    return any(
        text.startswith(prefix) and text.endswith(suffix)
        for text in map(normalize_statement, unmatched)
    )
