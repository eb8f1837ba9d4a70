"""The GRPO reward: +1 for each annotated concept that a description gets right, otherwise -1.

A one-of or yes-no group is one concept, and an any-of group is one for each value. The extractor
and its judge never see the annotation, so the reward depends only on what a description claims.
"""

from collections.abc import Sequence

from langcbm.bottleneck.extractor import Extractor
from langcbm.concepts.schema import Annotation, Schema
from langcbm.vlm.outputs import VlmOutput

_TRUNCATION_PENALTY = -1
"""Added for a truncated description, since scoring would give it no label."""


def compute_rewards(
    schema: Schema,
    extractor: Extractor,
    vlm_outputs: Sequence[VlmOutput],
    annotations: Sequence[Annotation],
) -> list[int]:
    extractions = extractor.extract([_drop_truncated_statement(schema, o) for o in vlm_outputs])
    return [
        _score_concepts(schema, extraction.concepts, annotation)
        + (0 if output.finished else _TRUNCATION_PENALTY)
        for output, extraction, annotation in zip(
            vlm_outputs, extractions, annotations, strict=True
        )
    ]


def _score_concepts(schema: Schema, predicted: Annotation, annotation: Annotation) -> int:
    """An omitted or contradicted group is missing from `predicted`, and all of it is wrong."""
    return sum(
        1 if is_correct else -1
        for name, expected in annotation.items()
        for is_correct in schema.groups[name].compare_values(predicted.get(name), expected)
    )


def _drop_truncated_statement(schema: Schema, output: VlmOutput) -> str:
    """A truncated statement can be a prefix of another one: "blue" of "blue green"."""
    text = output.description
    if output.finished or not (statements := schema.split_statements(text)):
        return text
    return text.rpartition(statements[-1])[0]
