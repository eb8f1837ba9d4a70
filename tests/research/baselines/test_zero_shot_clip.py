import io
import json
import string
import sys
from dataclasses import replace

import pytest
import torch
import transformers as tf
from PIL import Image

from langcbm.errors import LangCBMError
from langcbm.images.preprocessing import ImageSettings
from langcbm.research.baselines.settings import ClipSettings
from langcbm.research.baselines.zero_shot_clip import predict_zero_shot_clip
from tests.tiny import IMAGE_SIZE

CLASSES = ["barred", "leaf", "sky"]
IMAGE = ImageSettings(size=128)  # not the checkpoints' size
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = {**ENCODER, "image_size": IMAGE_SIZE, "patch_size": 8}
MAX_LENGTH = 32


def make_clip(directory):
    letters = [*string.ascii_lowercase, "."]
    tokens = [
        *letters,
        *(f"{letter}</w>" for letter in letters),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    tokenizer = tf.CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [])
    text = {
        **ENCODER,
        "vocab_size": len(tokens),
        "max_position_embeddings": MAX_LENGTH,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": IMAGE_SIZE}, crop_size=IMAGE_SIZE)
    config = tf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=16)
    return tf.CLIPModel(config), tf.CLIPProcessor(images, tokenizer)


def make_siglip(directory):
    import sentencepiece

    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([string.ascii_lowercase]),
        model_writer=pieces,
        model_type="char",
        minloglevel=2,
    )
    (directory / "pieces").write_bytes(pieces.getvalue())
    tokenizer = tf.SiglipTokenizer(
        str(directory / "pieces"), model_max_length=MAX_LENGTH, model_input_names=["input_ids"]
    )
    text = {**ENCODER, "vocab_size": len(tokenizer), "max_position_embeddings": MAX_LENGTH}
    images = tf.SiglipImageProcessorPil(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE})
    config = tf.SiglipConfig(text_config=text, vision_config=VISION)
    return tf.SiglipModel(config), tf.SiglipProcessor(images, tokenizer)


@pytest.fixture(scope="module", params=[make_clip, make_siglip])
def checkpoint(request, tmp_path_factory):
    tf.set_seed(0)
    directory = tmp_path_factory.mktemp("clip")
    model, processor = request.param(directory)
    model.logit_scale.data.fill_(4)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory), model.eval(), processor


def assert_matches_logits(result, logits):
    confidences, nearest = logits.softmax(1).max(1)
    assert [p.label for p in result.predictions] == [CLASSES[index] for index in nearest]
    within_rounding = pytest.approx(confidences.tolist(), abs=0.02)  # images may be in bfloat16
    assert [p.confidence for p in result.predictions] == within_rounding


def test_predictions_match_checkpoint_logits(checkpoint, tiny_examples):
    directory, model, processor = checkpoint
    examples = tiny_examples[:20]
    settings = ClipSettings(model=directory, names={"sky": "blue"})
    inputs = processor(
        text=[f"a photo of a {name}." for name in ("barred", "leaf", "blue")],
        images=[Image.open(example.image) for example in examples],
        padding="max_length",
        max_length=MAX_LENGTH,
        return_tensors="pt",
    )
    with torch.inference_mode():
        logits = model(**inputs).logits_per_image
    assert_matches_logits(predict_zero_shot_clip(settings, IMAGE, CLASSES, examples), logits)


def test_several_prompts_are_averaged_per_class(checkpoint, tiny_examples):
    directory, model, processor = checkpoint
    examples, prompts = tiny_examples[:4], ("a {class}", "{class} seen from afar")
    inputs = processor(
        text=[prompt.replace("{class}", name) for name in CLASSES for prompt in prompts],
        images=[Image.open(example.image) for example in examples],
        padding="max_length",
        max_length=MAX_LENGTH,
        return_tensors="pt",
    )
    with torch.inference_mode():
        output = model(**inputs)
        means = torch.nn.functional.normalize(output.text_embeds.view(3, 2, -1).mean(1))
        logits = model.logit_scale.exp() * output.image_embeds @ means.T
    settings = ClipSettings(model=directory, prompts=prompts)
    assert_matches_logits(predict_zero_shot_clip(settings, IMAGE, CLASSES, examples), logits)


def test_invalid_inputs_raise_descriptive_errors(checkpoint, tiny_examples, tmp_path):
    directory, examples = checkpoint[0], tiny_examples[:1]
    truncated = ClipSettings(model=directory, prompts=("very " * MAX_LENGTH + "{class}",))
    with pytest.raises(LangCBMError, match="'barred' and 'leaf' identically"):
        predict_zero_shot_clip(truncated, IMAGE, CLASSES, examples)
    with pytest.raises(LangCBMError, match="skye, but the classes are barred, leaf, sky"):
        predict_zero_shot_clip(
            ClipSettings(model=directory, names={"skye": "x"}), IMAGE, CLASSES, examples
        )
    missing = [replace(examples[0], image=str(tmp_path / "gone.png"))]
    with pytest.raises(LangCBMError, match=r"row 0: .*gone\.png"):
        predict_zero_shot_clip(ClipSettings(model=directory), IMAGE, CLASSES, missing)


def test_non_clip_checkpoint_is_rejected(tmp_path):
    tf.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(LangCBMError, match="its type is vit, not CLIP or SigLIP"):
        predict_zero_shot_clip(ClipSettings(model=str(tmp_path)), IMAGE, CLASSES, [])


def test_clip_settings_reject_prompt_without_placeholder():
    with pytest.raises(LangCBMError, match=r"'a photo' must hold \{class\}"):
        ClipSettings.parse({"model": "a/b", "prompts": ["a photo"]}, "params.yaml")


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("001.Black_footed_Albatross", "Black footed Albatross"),
        ("killer+whale", "killer whale"),
        ("HER2+", "HER2+"),
        ("1.5 mm", "1.5 mm"),
    ],
)
def test_format_prompts_normalizes_label(label, expected):
    assert ClipSettings(model="a/b", prompts=("{class}",)).format_prompts(label) == [expected]


def test_open_clip_checkpoint_reports_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "open_clip", None)
    (tmp_path / "open_clip_config.json").write_text("{}")
    with pytest.raises(LangCBMError, match="its `clip` extra"):
        predict_zero_shot_clip(ClipSettings(model=str(tmp_path)), IMAGE, CLASSES, [])


def test_predictions_match_open_clip_logits(tiny_examples, tmp_path):
    open_clip = pytest.importorskip("open_clip")
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": IMAGE_SIZE, "patch_size": 8, "layers": 1, "width": 64},
        "text_cfg": {"context_length": MAX_LENGTH, "layers": 1, "width": 32, "heads": 2},
    }
    tf.set_seed(0)
    model = open_clip.CLIP(**config).eval()
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.save(model.state_dict(), tmp_path / "open_clip_pytorch_model.bin")
    examples, preprocess = tiny_examples[:8], open_clip.image_transform(IMAGE_SIZE, is_train=False)
    with torch.inference_mode():
        logits, _ = model.get_logits(
            torch.stack([preprocess(Image.open(example.image)) for example in examples]),
            open_clip.tokenize([f"a photo of a {name}." for name in CLASSES], MAX_LENGTH),
        )
    assert_matches_logits(
        predict_zero_shot_clip(ClipSettings(model=str(tmp_path)), IMAGE, CLASSES, examples), logits
    )
