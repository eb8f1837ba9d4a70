"""Zero-shot CLIP: predicts the class whose prompt embedding is nearest to the image embedding.

The checkpoint can be CLIP or SigLIP, in transformers' format or open_clip's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from langcbm.data.examples import Example
from langcbm.errors import LangCBMError, format_list, require_extra
from langcbm.images.preprocessing import ImageSettings, Pixels
from langcbm.research.baselines.outputs import BaselinePredictions, suggest_label
from langcbm.research.baselines.settings import ClipSettings
from langcbm.training.descriptions import describe_examples
from langcbm.vlm.hardware import create_autocast, get_device
from langcbm.vlm.outputs import VlmOutput
from langcbm.vlm.settings import resolve_model_directory

_OPEN_CLIP_CONFIG = "open_clip_config.json"
_OPEN_CLIP_WEIGHTS = "open_clip_pytorch_model.bin"


@dataclass(frozen=True)
class _ClipEncoders:
    """Both encoders return unnormalized embeddings (rows, width), on the device."""

    image_size: int
    """The side of the image encoder's square input."""
    logit_scale: float
    """The learned factor from cosine similarities to logits."""
    tokenize: Callable[[list[str]], Tensor]
    embed_tokens: Callable[[Tensor], Tensor]
    embed_images: Callable[[list[Image.Image]], Tensor]


@torch.inference_mode()
def predict_zero_shot_clip(
    settings: ClipSettings,
    image_settings: ImageSettings,
    classes: Sequence[str],
    examples: Sequence[Example],
) -> BaselinePredictions:
    """Images are cropped by `image_settings.crop`, and resized to the checkpoint's input size.

    Raises:
        LangCBMError: for an unusable checkpoint or image, or classes with identical tokens.
    """
    if unknown := settings.names.keys() - set(classes):
        raise LangCBMError(
            f"`clip.names` has the keys {format_list(sorted(unknown))}, but the classes are "
            f"{format_list(classes, 40)}."
        )
    encoders = _load_clip_encoders(settings)
    class_embeddings = _embed_classes(encoders, settings, classes)
    clip_image_settings = ImageSettings(size=encoders.image_size, crop=image_settings.crop)
    outputs = describe_examples(
        _EmbeddingReadout(encoders), examples, clip_image_settings, "Zero-shot CLIP"
    )
    predictions = []
    for example in examples:
        cosines = class_embeddings @ torch.tensor(outputs[example.id].embedding)
        confidence, nearest = (encoders.logit_scale * cosines).softmax(0).max(0)
        predictions.append(suggest_label(classes[int(nearest)], float(confidence)))
    return BaselinePredictions(predictions, correctable=None, bottleneck=None)


def _embed_classes(
    encoders: _ClipEncoders, settings: ClipSettings, classes: Sequence[str]
) -> Tensor:
    """Return unit vectors of shape (classes, width)."""
    labels_by_tokens: dict[bytes, str] = {}
    means = []
    for label in classes:
        ids = encoders.tokenize(settings.format_prompts(label))
        if (first_label := labels_by_tokens.setdefault(ids.numpy().tobytes(), label)) != label:
            raise LangCBMError(
                f"{settings.model} tokenizes the prompts for {first_label!r} and {label!r} "
                "identically. Shorten the `prompts`, or give those classes other `names`."
            )
        means.append(normalize(encoders.embed_tokens(ids)).mean(0))
    return normalize(torch.stack(means)).cpu()


@dataclass
class _EmbeddingReadout:
    """A readout that returns only an embedding, so that CLIP reuses the VLM's image loading."""

    encoders: _ClipEncoders
    batch_size: int = 16

    def describe_images(self, pixels: Pixels) -> list[VlmOutput]:
        with create_autocast(get_device()):
            embeddings = self.encoders.embed_images([Image.fromarray(image) for image in pixels])
        return [VlmOutput("", embedding=row) for row in normalize(embeddings.float()).cpu().numpy()]


def _load_clip_encoders(settings: ClipSettings) -> _ClipEncoders:
    """Prefer transformers' format if the checkpoint has both, since it needs no extra.

    Raises:
        LangCBMError: if the checkpoint is missing, or is not CLIP-style.
    """
    directory = resolve_model_directory(
        settings.model, settings.revision, "The CLIP model", "its `revision`"
    )
    try:
        has_transformers_weights = any(directory.glob("model*.safetensors"))
        if (directory / _OPEN_CLIP_CONFIG).exists() and not has_transformers_weights:
            return _load_open_clip_encoders(directory, settings)
        return _load_transformers_encoders(directory)
    except (OSError, ValueError, RuntimeError) as error:
        raise LangCBMError(f"Cannot use the CLIP model in {directory}: {error}") from error


def _load_transformers_encoders(directory: Path) -> _ClipEncoders:
    config: Any = transformers.AutoConfig.from_pretrained(directory)
    device = get_device()
    if not issubclass(type(config), transformers.CLIPConfig | transformers.SiglipConfig):
        raise ValueError(f"its type is {config.model_type}, not CLIP or SigLIP")
    processor = transformers.AutoProcessor.from_pretrained(directory, backend="pil")
    model = transformers.AutoModel.from_pretrained(
        directory, dtype=torch.float32, use_safetensors=True
    ).to(device)
    # SigLIP pools the last position, and was trained on fully padded texts with no mask.
    padding = {"padding": "max_length", "max_length": config.text_config.max_position_embeddings}

    def tokenize(texts: list[str]) -> Tensor:
        encoded = processor.tokenizer(texts, truncation=True, split_special_tokens=True, **padding)
        return torch.tensor(encoded["input_ids"])

    def embed_images(images: list[Image.Image]) -> Tensor:
        values = processor.image_processor(images, return_tensors="pt")["pixel_values"]
        embeddings: Tensor = model.get_image_features(values.to(device)).pooler_output
        return embeddings

    return _ClipEncoders(
        image_size=config.vision_config.image_size,
        logit_scale=model.logit_scale.exp().item(),
        tokenize=tokenize,
        embed_tokens=lambda ids: model.get_text_features(ids.to(device)).pooler_output,
        embed_images=embed_images,
    )


def _load_open_clip_encoders(directory: Path, settings: ClipSettings) -> _ClipEncoders:
    with require_extra("clip", f"The open_clip checkpoint {settings.model}"):
        import open_clip
    if not Path(settings.model).is_dir() and not any(directory.glob("*.safetensors")):
        # Downloads into `directory`. open_clip loads it with `weights_only`, so it runs no code.
        hf_hub_download(settings.model, _OPEN_CLIP_WEIGHTS, revision=settings.revision)
    name, device = f"local-dir:{directory}", get_device()
    model, preprocess = open_clip.create_model_from_pretrained(name, device=device)
    model.eval()
    size = model.visual.image_size
    return _ClipEncoders(
        image_size=size if isinstance(size, int) else max(size),
        logit_scale=model.logit_scale.exp().item(),
        tokenize=open_clip.get_tokenizer(name),
        embed_tokens=lambda ids: model.encode_text(ids.to(device)),
        embed_images=lambda images: model.encode_image(
            torch.stack([preprocess(image) for image in images]).to(device)
        ),
    )
