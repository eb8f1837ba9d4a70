"""Compiles a schema into the extractor's ONNX graph."""

import json
from collections import defaultdict

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from langcbm.bottleneck.onnx_session import IR_VERSION, ML_OPSET, OPSET
from langcbm.concepts.schema import Schema
from langcbm.concepts.statements import generate_negations, normalize_statement

_IndexedClaim = tuple[int, bool]


def export_extractor(schema: Schema) -> bytes:
    """Return a graph from normalized statements (n,) to `concept` (n,) and `affirmed` (n,).

    `concept` is -1 for an unmatched statement. The graph is a hash lookup, so its cost does not
    grow with the schema.
    """
    claims = _build_lookup_table(schema)
    concept, affirmed = zip(*claims.values(), (-1, False), strict=True)
    graph = helper.make_graph(
        [
            helper.make_node(
                "LabelEncoder",
                ["statement"],
                ["row"],
                domain="ai.onnx.ml",
                keys_strings=list(claims),
                values_int64s=range(len(claims)),
                default_int64=len(claims),
            ),
            helper.make_node("Gather", ["concept_of_row", "row"], ["concept"]),
            helper.make_node("Gather", ["affirmed_of_row", "row"], ["affirmed"]),
        ],
        "extractor",
        [helper.make_tensor_value_info("statement", TensorProto.STRING, [None])],
        [
            helper.make_tensor_value_info("concept", TensorProto.INT64, [None]),
            helper.make_tensor_value_info("affirmed", TensorProto.BOOL, [None]),
        ],
        [
            numpy_helper.from_array(np.array(concept, np.int64), "concept_of_row"),
            numpy_helper.from_array(np.array(affirmed), "affirmed_of_row"),
        ],
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", ML_OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    helper.set_model_props(model, {"concepts": json.dumps([c.name for c in schema.concepts])})
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def _build_lookup_table(schema: Schema) -> dict[str, _IndexedClaim]:
    """Map every accepted statement to a concept index, and whether it affirms that concept."""
    explicit: dict[str, _IndexedClaim] = {}
    implied: defaultdict[str, set[_IndexedClaim]] = defaultdict(set)
    for index, concept in enumerate(schema.concepts):
        sentences = [
            normalize_statement(sentence) for sentence in (concept.sentence, *concept.alternatives)
        ]
        explicit |= dict.fromkeys(sentences, (index, True))
        if concept.literal:
            sentences.append(normalize_statement(concept.literal))
            implied[sentences[-1]].add((index, True))
        for negation in sorted(set().union(*map(generate_negations, sentences))):
            implied[negation].add((index, False))
    # An ambiguous implied statement stays unmatched, and explicit sentences take precedence.
    return {text: min(claims) for text, claims in implied.items() if len(claims) == 1} | explicit
