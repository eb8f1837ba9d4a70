"""The tiny model behind a real `transformers serve`, from the weights that `pull` writes."""

import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import langcbm
from langcbm.errors import LangCBMError
from langcbm.images.preprocessing import ImageSettings
from langcbm.vlm import backbone as backbone_module
from langcbm.vlm import canaries
from langcbm.vlm.backends.remote import RemoteBackend
from langcbm.vlm.generate import GenerateReadout
from langcbm.vlm.outputs import Generation, Token, strip_whitespace
from langcbm.vlm.server_weights import write_server_weights
from langcbm.vlm.settings import ADAPTER_WEIGHTS_FILENAME, VlmServerSettings
from tests.fake_vlm_server import copy_model_with_canaries
from tests.tiny import IMAGE_SETTINGS, IMAGE_SIZE, PROMPT, SCHEMA
from tests.training_runs import make_trained_vlm

ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def vlm(tiny_bundle):
    return langcbm.load(tiny_bundle).vlm


@pytest.fixture(scope="module")
def local_readout(vlm):
    return GenerateReadout(vlm.load_backbone(), SCHEMA)


@pytest.fixture(scope="module")
def url(vlm, tmp_path_factory):
    weights = tmp_path_factory.mktemp("weights")
    write_server_weights(vlm.load_backbone(), IMAGE_SIZE, weights)
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", weights]
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", "0", "--device", "cpu"],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as server:
        try:
            log = ""
            while not (match := re.search(r"running on (http://\S+)", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            yield match[1]
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_served_model_passes_canaries_and_matches_local_descriptions(
    url, local_readout, tiny_bundle, tiny_images, tmp_path
):
    model_directory = copy_model_with_canaries(
        tiny_bundle, tmp_path / "model", local_readout.record_canaries(IMAGE_SIZE)
    )
    images = sorted(tiny_images.iterdir())[:8]
    expected = [
        local_readout.describe_images(np.asarray(Image.open(image))[None])[0] for image in images
    ]

    predictions = langcbm.load(model_directory, vlm_url=url).predict(images)

    for prediction, output in zip(predictions, expected, strict=True):
        # Rounding may break a tie between two orders of the sentences the other way.
        assert {*SCHEMA.split_statements(prediction.description)} == {
            *SCHEMA.split_statements(output.description)
        }
    assert any(p.label for p in predictions)
    # This server gives no log probabilities.
    assert all(p.confidence is None and not p.probabilities for p in predictions)


def test_server_with_other_weights_is_rejected(url, vlm, tmp_path):
    """The mismatch is symmetric, so the one server is checked with another model's canaries."""
    adapter = shutil.copytree(vlm.adapter_directory, tmp_path / "adapter")
    tensors = load_file(adapter / ADAPTER_WEIGHTS_FILENAME)
    save_file(
        {k: t for k, t in tensors.items() if "vision_model" not in k},
        adapter / ADAPTER_WEIGHTS_FILENAME,
    )
    other_readout = GenerateReadout(
        make_trained_vlm(vlm.base_directory, adapter).load_backbone(), SCHEMA
    )
    other_readout.record_canaries(IMAGE_SIZE).write_json(file := tmp_path / "canaries.json")
    with pytest.raises(LangCBMError, match="does not run this model"):
        RemoteBackend(
            VlmServerSettings(url=url), PROMPT, ImageSettings(size=IMAGE_SIZE), SCHEMA, file
        )


def test_canaries_tolerate_rounding_but_not_base_model(vlm, local_readout, monkeypatch):
    recorded = local_readout.record_canaries(IMAGE_SIZE)
    images = np.stack([canaries.create_canary_image(seed, IMAGE_SIZE) for seed in range(8)])

    def compute_distances(backbone):
        generations = GenerateReadout(backbone, SCHEMA).generate(
            images, canaries.CANARY_TOKEN_COUNT + 1
        )
        return [
            recorded.compute_distance(seed, generation)
            for seed, generation in enumerate(generations)
        ]

    other_dtype = {torch.float32: torch.bfloat16}.get(backbone_module.get_dtype(), torch.float32)
    monkeypatch.setattr(backbone_module, "get_dtype", lambda: other_dtype)
    assert (
        0
        < np.median(compute_distances(vlm.load_backbone()))
        < canaries.CANARY_LOGPROB_TOLERANCE / 2
    )
    assert (
        min(
            compute_distances(
                backbone_module.Backbone.load(vlm.base_directory, PROMPT, IMAGE_SETTINGS)
            )
        )
        > canaries.CANARY_LOGPROB_TOLERANCE
    )


def test_canary_distance_is_margin_at_divergence():
    steps = [(" The", []), (" granule", [(" granules", -0.3), (" cell", -2.1)]), (" type", [])]
    tokens = [
        Token(text, -0.1, alternatives) for text, alternatives in [*steps, ("</s>", [(".", -1.1)])]
    ]
    recorded = canaries.Canaries(prompt_tokens=1, max_tokens=9, end="</s>", answers=[tokens])
    for text, distance in {
        "The granule type": 0,
        "The granule type.": 1,
        "The granules are red.": 0.2,
        "The cell is big.": 2,
        "The granule colour": np.inf,
        "": np.inf,
    }.items():
        assert recorded.compute_distance(0, Generation(text, True)) == pytest.approx(distance)


def test_canary_images_never_change():
    """Every stored record depends on them, so a change needs a new `format_version`."""
    assert [int(canaries.create_canary_image(seed, 64).sum()) for seed in (0, 31)] == [
        1109870,
        2216669,
    ]


def test_generate_logits_favor_annotated_value(local_readout, tiny_examples):
    examples = tiny_examples[-24:]
    outputs = local_readout.describe_images(
        np.stack([Image.open(example.image) for example in examples])
    )
    margins = [
        logits[example.annotation["colour"]] - max(logits.values())
        for example, output in zip(examples, outputs, strict=True)
        if (logits := output.logits.get("colour"))
    ]
    assert margins.count(0) >= 20


def test_generated_tokens_hold_model_log_probabilities(backbone, pixels):
    (generation,) = GenerateReadout(backbone, SCHEMA).generate(pixels[:1], 6)
    ids, values = torch.tensor([backbone.prompt_ids]), backbone.to_pixel_values(pixels[:1])
    logprobs = backbone.model(input_ids=ids, pixel_values=values).logits[0, -1].log_softmax(-1)
    first = generation.tokens[0]
    listed = [first.logprob, *(logprob for _, logprob in first.others)]
    assert listed == pytest.approx(logprobs.topk(20).values.tolist(), abs=1e-4)
    assert strip_whitespace(generation.text).startswith(
        strip_whitespace("".join(token.text for token in generation.tokens))
    )


@pytest.mark.parametrize("adds_bos_token", [False, True])
def test_exported_processor_reproduces_training_inputs(tiny_base, pixels, tmp_path, adds_bos_token):
    base, prompt = tmp_path / "base", 'Say {{ "ü" }} \\n\n{% this.'
    shutil.copytree(tiny_base, base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_bos_token = adds_bos_token
    tokenizer.save_pretrained(base)
    backbone = backbone_module.Backbone.load(base, prompt, IMAGE_SETTINGS)
    write_server_weights(backbone, IMAGE_SIZE, tmp_path / "weights")

    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "weights")
    # As in vLLM: the message may be one string with the image first, and no BOS is added.
    message = {"role": "user", "content": f"<image>\n{prompt}"}
    text = processor.apply_chat_template([message], add_generation_prompt=True)
    image = Image.fromarray(pixels[0])
    inputs = processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt")

    assert inputs["input_ids"][0].tolist() == backbone.prompt_ids
    assert not adds_bos_token or backbone.prompt_ids[0] == tokenizer.bos_token_id
    expected = backbone.to_pixel_values(pixels[:1]).float()
    assert torch.allclose(inputs["pixel_values"], expected, atol=0.01)
    eos_token_id = transformers.GenerationConfig.from_pretrained(tmp_path / "weights").eos_token_id
    assert eos_token_id == backbone.eos_token_id


@pytest.mark.parametrize(("size", "is_centered"), [(16, False), (16, True), (48, False)])
def test_server_weights_have_training_size_as_native_size(tiny_bases, tmp_path, size, is_centered):
    """vLLM's Idefics3 accepts only images of `vision_config.image_size`."""
    image = ImageSettings(size=size, centred_positions=is_centered, tower_layers=1)
    backbone = backbone_module.Backbone.load(tiny_bases["smolvlm"], PROMPT, image)
    inputs = {
        "input_ids": torch.tensor([backbone.prompt_ids]),
        "pixel_values": backbone.to_pixel_values(canaries.create_canary_image(0, size)[None]),
    }
    expected = backbone.model(**inputs).logits
    write_server_weights(backbone, size, tmp_path)

    served = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert served.config.vision_config.image_size == size
    assert torch.equal(served(**inputs).logits, expected)
