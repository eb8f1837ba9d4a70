import numpy as np
import pytest
import torch
from PIL import Image

from langcbm.concepts.schema import Schema
from langcbm.images.preprocessing import ImageSettings
from langcbm.research.baselines.zero_shot_vlm import (
    ZERO_SHOT_PROMPT,
    ZeroShotReadout,
    build_questions,
    load_zero_shot_readout,
)
from langcbm.vlm import backbone as backbone_module
from tests.tiny import IMAGE_SETTINGS, IMAGE_SIZE, SCHEMA

PIXELS = np.random.default_rng(0).integers(0, 256, (2, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
LIST_SCHEMA = Schema.model_validate(
    {
        "list_lead": "It is",
        "groups": {
            "furry": {
                "kind": "yes-no",
                "values": {"yes": {"sentence": "furry"}, "no": {"sentence": "not furry"}},
            },
            "colour": {"kind": "any-of", "template": "{value}", "none": "pale", "values": ["red"]},
        },
    }
)


@pytest.fixture
def backbone(tiny_base, monkeypatch):
    monkeypatch.setattr(backbone_module, "get_dtype", lambda: torch.float32)
    return backbone_module.Backbone.load(tiny_base, ZERO_SHOT_PROMPT, IMAGE_SETTINGS)


def compute_reference_logprobs(backbone, question, pixels):
    """Return each reply's log probability, from a separate pass of the stock model."""
    last_content = max("<image>", ZERO_SHOT_PROMPT, key=backbone.chat_prompt.index)
    chat = backbone.chat_prompt.replace(last_content, f"{last_content} {question.text}")
    inputs = backbone.processor(
        text=chat, images=[Image.fromarray(pixels)], add_special_tokens=False, return_tensors="pt"
    )
    prompt = inputs["input_ids"][0].tolist()
    replies = question.reply_schema
    paths = backbone.encode_completions(
        [f"{replies.format_prefix([])} {c.sentence}".strip() for c in replies.concepts]
    )
    scores = torch.zeros(len(paths))
    for index, path in enumerate(paths):
        with torch.inference_mode():
            model_output = backbone.model(
                torch.tensor([prompt + path]), pixel_values=inputs["pixel_values"]
            )
        for depth, token in enumerate(path):
            allowed = sorted({other[depth] for other in paths if other[:depth] == path[:depth]})
            logits = model_output.logits[0, len(prompt) - 1 + depth, allowed]
            scores[index] += logits.log_softmax(0)[allowed.index(token)]
    return scores.tolist()


@pytest.mark.parametrize("schema", [SCHEMA, LIST_SCHEMA], ids=["sentences", "list"])
def test_logits_match_base_model_on_each_question_alone(tiny_base, backbone, schema):
    output = load_zero_shot_readout(
        tiny_base, ImageSettings(size=IMAGE_SIZE), schema
    ).describe_images(PIXELS)[1]
    for question in build_questions(schema):
        expected, actual = (
            compute_reference_logprobs(backbone, question, PIXELS[1]),
            output.logits[question.group],
        )
        if question.value is None:
            assert list(actual.values()) == pytest.approx(expected, abs=1e-3)
            assert schema.concepts_by_group[question.group][np.argmax(expected)].sentence in (
                schema.split_statements(output.description)
            )
        else:
            yes, no = expected
            assert actual[question.value] == pytest.approx(yes - no, abs=1e-3)
            (concept,) = (c for c in schema.concepts if c.value == question.value)
            assert (concept.sentence in schema.split_statements(output.description)) == (yes > no)


def test_image_tokens_are_computed_once_for_all_questions(backbone):
    vision_runs = []
    backbone.vision_encoder.register_forward_hook(lambda *_: vision_runs.append(1))
    embedded = []
    backbone.language_model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: embedded.append(backbone.model.config.image_token_id in inputs[0])
    )
    ZeroShotReadout(backbone, SCHEMA, IMAGE_SIZE).describe_images(PIXELS)
    assert len(vision_runs) == 1
    assert embedded == [True] + [False] * len(build_questions(SCHEMA))


def test_small_images_are_resized_to_pretraining_size(tiny_base):
    small = PIXELS[:, ::2, ::2]
    enlarged = np.stack(
        [Image.fromarray(image).resize((IMAGE_SIZE, IMAGE_SIZE)) for image in small]
    )
    actual = load_zero_shot_readout(
        tiny_base, ImageSettings(size=IMAGE_SIZE // 2), SCHEMA
    ).describe_images(small)
    assert actual == load_zero_shot_readout(
        tiny_base, ImageSettings(size=IMAGE_SIZE), SCHEMA
    ).describe_images(enlarged)


def test_build_questions_offers_sentences_and_splits_any_of_groups_by_value():
    assert [(q.group, q.text) for q in build_questions(LIST_SCHEMA)] == [
        ("furry", 'Which is true: "It is furry." or "It is not furry."?'),
        ("colour", 'Is this true: "It is red." Answer yes or no.'),
    ]
    assert [(q.group, q.value) for q in build_questions(SCHEMA)] == [
        ("colour", None),
        ("bar", None),
        ("spots", "red"),
        ("spots", "yellow"),
    ]
