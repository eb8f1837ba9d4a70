import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from langcbm import LangCBMError
from langcbm.images.preprocessing import ImageSettings
from langcbm.vlm import architectures
from langcbm.vlm.architectures.smolvlm import SmolVlmArchitecture
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.settings import VlmSettings
from tests.tiny import IMAGE_SETTINGS, IMAGE_SIZE, PROMPT


def test_prompt_ids_and_pixel_values_match_processor(backbone, pixels):
    expected = backbone.processor(
        text=backbone.chat_prompt, images=[Image.fromarray(pixels[0])], return_tensors="pt"
    )
    assert backbone.prompt_ids == expected["input_ids"][0].tolist()
    torch.testing.assert_close(backbone.to_pixel_values(pixels[:1]), expected["pixel_values"])
    assert type(backbone.processor.image_processor).__name__.endswith("Pil")


def test_encode_completions_matches_tokenizing_whole_conversation(backbone):
    tokenize = backbone.processor.tokenizer.encode
    (completion_ids,) = backbone.encode_completions(["The ground is light blue."])
    assert tokenize(backbone.chat_prompt) + completion_ids == tokenize(
        f"{backbone.chat_prompt} The ground is light blue."
    )


def test_encode_completions_treats_special_tokens_as_text(backbone):
    (completion_ids,) = backbone.encode_completions(["An <image> ends in </s> here."])
    assert not set(completion_ids) & {backbone.eos_token_id, backbone.model.config.image_token_id}


def test_smolvlm_loads_at_other_sizes_without_image_splitting(tiny_bases):
    backbone = Backbone.load(tiny_bases["smolvlm"], PROMPT, ImageSettings(size=48))
    assert backbone.prompt_ids.count(backbone.model.config.image_token_id) == 9


def test_prompt_has_one_bos_token_when_tokenizer_adds_one(tiny_base, tmp_path):
    base_directory = shutil.copytree(tiny_base, tmp_path / "base")
    tokenizer = Backbone.load(base_directory, PROMPT, IMAGE_SETTINGS).processor.tokenizer
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(base_directory)
    ids = Backbone.load(base_directory, PROMPT, IMAGE_SETTINGS).prompt_ids
    assert (ids[0], ids.count(tokenizer.bos_token_id)) == (tokenizer.bos_token_id, 1)


@pytest.mark.parametrize(
    ("architecture", "message"), [("smolvlm", "a multiple of 16, not 40"), ("llava", "32, not 40")]
)
def test_load_rejects_unsupported_image_size(tiny_bases, architecture, message):
    with pytest.raises(LangCBMError, match=f"image.size must be {message}"):
        Backbone.load(tiny_bases[architecture], PROMPT, ImageSettings(size=40))


def test_llava_ignores_vision_layer_limit(tiny_bases):
    model = Backbone.load(
        tiny_bases["llava"], PROMPT, ImageSettings(size=IMAGE_SIZE, tower_layers=1)
    ).model
    assert any("vision" in name and ".layers.1." in name for name in model.state_dict())


def test_smolvlm_keeps_only_lowest_vision_layers(tiny_bases):
    tiny_base = tiny_bases["smolvlm"]
    all_weights = Backbone.load(tiny_base, PROMPT, IMAGE_SETTINGS).model.state_dict()
    truncated = Backbone.load(
        tiny_base, PROMPT, ImageSettings(size=IMAGE_SIZE, tower_layers=1)
    ).model
    assert all(
        torch.equal(weight, all_weights[name]) for name, weight in truncated.state_dict().items()
    )
    dropped = all_weights.keys() - truncated.state_dict().keys()
    assert dropped == {name for name in all_weights if "vision" in name and ".layers.1." in name}
    untruncated = Backbone.load(
        tiny_base, PROMPT, ImageSettings(size=IMAGE_SIZE, tower_layers=3)
    ).model
    assert untruncated.state_dict().keys() == all_weights.keys()


def test_load_rejects_unsupported_architecture(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(LangCBMError, match="its type is bert, not LLaVA or SmolVLM"):
        Backbone.load(tmp_path, PROMPT, IMAGE_SETTINGS)


def test_load_uses_architecture_that_is_only_listed(tiny_bases, monkeypatch):
    class CustomArchitecture(SmolVlmArchitecture):
        def reshape_pixel_values(self, pixel_values):
            return pixel_values.flatten()

    monkeypatch.setattr(architectures, "ARCHITECTURES", (CustomArchitecture(),))
    backbone = Backbone.load(tiny_bases["smolvlm"], PROMPT, IMAGE_SETTINGS)
    assert backbone.to_pixel_values(np.zeros((1, 2, 2, 3), np.uint8)).shape == (12,)


def test_embed_inputs_treats_placeholder_after_prefix_as_token(backbone, pixels):
    placeholder_id = backbone.model.config.image_token_id
    input_ids = torch.tensor([[*backbone.prompt_ids, placeholder_id]] * 2)
    image_tokens = backbone.encode_images(backbone.to_pixel_values(pixels[:2]))
    embeddings = backbone.embed_inputs(input_ids, image_tokens, len(backbone.prompt_ids))
    table = backbone.language_model.get_input_embeddings().weight
    assert torch.equal(embeddings[:, :-1], backbone.embed_inputs(input_ids[:, :-1], image_tokens))
    assert torch.equal(embeddings[0, -1], table[placeholder_id])


def test_hub_model_requires_commit_hash():
    with pytest.raises(LangCBMError, match=r"full commit hash \(got 'main'"):
        VlmSettings.parse({"base": "a/b", "revision": "main", "prompt": "p"}, "params.yaml")
    with pytest.raises(LangCBMError, match="neither a directory nor a Hugging Face name"):
        VlmSettings(base="a/b", prompt="p").resolve_directory()
