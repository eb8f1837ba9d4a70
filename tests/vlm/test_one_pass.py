import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings

from langcbm.concepts.schema import Schema
from langcbm.vlm.hardware import get_device, has_int8, has_onednn, use_cpu_eager_attention
from langcbm.vlm.kernels import measure_activation_ranges, replace_linear_layers
from langcbm.vlm.one_pass import OnePassReadout
from tests.strategies import schemas
from tests.tiny import SCHEMA

LIST_SCHEMA = Schema(
    list_lead="This animal is",
    groups={
        name: {
            "kind": "yes-no",
            "values": {"1": {"sentence": name}, "0": {"sentence": f"not {name}"}},
        }
        for name in ("black", "blue", "furry")
    },
)


@torch.no_grad()
def compute_reference_logits(backbone, schema, pixels, fixed_sentences=()):
    """Score each sentence alone, with the stock model, a causal mask and the full output layer."""
    prefix = schema.format_prefix(fixed_sentences)
    start = len(backbone.prompt_ids + backbone.encode_completions([prefix])[0])
    sequences = {
        c: backbone.prompt_ids + backbone.encode_completions([f"{prefix} {c.sentence}".strip()])[0]
        for c in schema.concepts
    }
    scores = {}
    for concept, sequence in sequences.items():
        logits = backbone.model(
            input_ids=torch.tensor([sequence], device=backbone.model.device),
            pixel_values=backbone.to_pixel_values(pixels[None]).to(backbone.model.device),
        ).logits[0]
        scores[concept] = 0.0
        # EOS is a choice too, where one sentence is a prefix of another: "1." and "1.5."
        for index, token_id in enumerate([*sequence[start:], backbone.eos_token_id], start):
            allowed = {
                [*other, backbone.eos_token_id][index]
                for other in sequences.values()
                if other[:index] == sequence[:index]
            }
            next_logits = logits[index - 1]
            scores[concept] += next_logits[token_id] - next_logits[[*allowed]].logsumexp(0)
    expected = {}
    for name, concepts in schema.concepts_by_group.items():
        group_logits = torch.tensor([scores[concept] for concept in concepts])
        is_multi_label = schema.groups[name].is_multi_label
        logits = (
            group_logits[:-1] - group_logits[-1] if is_multi_label else group_logits.log_softmax(0)
        )
        expected[name] = dict(zip(schema.groups[name].values, logits.tolist(), strict=True))
    return expected


def assert_close(logits, expected, tolerance=2e-4):
    assert logits.keys() == expected.keys()
    for name in expected:
        assert logits[name] == pytest.approx(expected[name], abs=tolerance)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(schema=schemas())
def test_logits_match_each_sentence_scored_alone(backbone, pixels, schema):
    backbone.model.to(get_device())
    (output,) = OnePassReadout(backbone, schema).describe_images(pixels[:1])
    assert_close(output.logits, compute_reference_logits(backbone, schema, pixels[0]))


@pytest.mark.parametrize(
    ("schema", "fixed_values"), [(SCHEMA, {"bar": "no"}), (LIST_SCHEMA, {"blue": "0"})]
)
def test_logits_are_conditioned_on_fixed_values(backbone, pixels, schema, fixed_values):
    readout = OnePassReadout(backbone, schema)
    assert_close(
        readout.describe_images(pixels[:1])[0].logits,
        compute_reference_logits(backbone, schema, pixels[0]),
    )
    (output,) = readout.describe_images(pixels[:1], fixed_values)
    sentences = [concept.sentence for concept in schema.get_stated_concepts(fixed_values)]
    expected = compute_reference_logits(backbone, schema, pixels[0], sentences)
    assert_close(
        output.logits,
        {name: group_logits for name, group_logits in expected.items() if name not in fixed_values},
    )
    assert sentences[0] in schema.split_statements(output.description)


def test_logits_do_not_depend_on_batch_or_group_order(backbone, pixels):
    batched = OnePassReadout(backbone, SCHEMA).describe_images(pixels)
    reordered = OnePassReadout(backbone, Schema(groups=dict(reversed(SCHEMA.groups.items()))))
    for image, output in zip(pixels, batched, strict=True):
        (single,) = reordered.describe_images(image[None])
        assert_close(single.logits, output.logits)
        assert set(SCHEMA.split_statements(single.description)) == set(
            SCHEMA.split_statements(output.description)
        )
    assert batched[0].logits != batched[1].logits


def test_groups_that_differ_only_after_the_value_get_distinct_logits(backbone, pixels):
    groups = {
        structure: {"template": f"There are {{value}} {structure}.", "values": ["few", "many"]}
        for structure in ("granules", "vacuoles")
    }
    (output,) = OnePassReadout(backbone, Schema(groups=groups)).describe_images(pixels[:1])
    assert abs(output.logits["granules"]["few"] - output.logits["vacuoles"]["few"]) > 1e-3


@pytest.mark.skipif(not has_onednn(), reason="the packed kernels need an x86 CPU")
def test_packed_kernels_match_reference(backbone, pixels):
    expected = compute_reference_logits(backbone, SCHEMA, pixels[0])
    readout = OnePassReadout(backbone, SCHEMA)
    use_cpu_eager_attention(backbone.model)
    replace_linear_layers(backbone, None)
    assert_close(readout.describe_images(pixels[:1])[0].logits, expected)


@pytest.mark.skipif(not has_int8(), reason="the CPU has no int8 instructions")
def test_int8_logits_are_close_and_independent_of_batch(backbone, pixels):
    def to_array(outputs):
        return np.array(
            [
                [x for group_logits in r.logits.values() for x in group_logits.values()]
                for r in outputs
            ]
        )

    readout = OnePassReadout(backbone, SCHEMA)
    exact = to_array(readout.describe_images(pixels))
    replace_linear_layers(
        backbone, measure_activation_ranges(backbone, lambda: readout.describe_images(pixels))
    )
    quantized = to_array(readout.describe_images(pixels))
    assert 0 < np.abs(quantized - exact).mean() < 0.05 * exact.std()
    np.testing.assert_allclose(
        to_array(readout.describe_images(pixels[2:3])), quantized[2:3], atol=0.02
    )
