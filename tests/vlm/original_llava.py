"""A tiny checkpoint laid out as LLaVA-Med is, and its forward pass with no transformers code."""

import io
import json

import sentencepiece
import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.tiny import IMAGE_SIZE, PROMPT, SCHEMA

VISION_PREFIX = "model.vision_tower.vision_tower.vision_model."
PATCH_SIZE = 8
VISION_HIDDEN_SIZE = 128
TEXT_HIDDEN_SIZE = 32
VOCABULARY_SIZE = 340
CONFIG = {
    "architectures": ["LlavaMistralForCausalLM"],
    "model_type": "llava_mistral",
    "mm_vision_tower": "openai/clip-vit-large-patch14-336",
    "mm_hidden_size": VISION_HIDDEN_SIZE,
    "mm_projector_type": "mlp2x_gelu",
    "mm_vision_select_layer": -2,
    "mm_vision_select_feature": "patch",
    "mm_use_im_start_end": False,
    "mm_use_im_patch_token": False,
    "image_aspect_ratio": "pad",
    "hidden_act": "silu",
    "hidden_size": TEXT_HIDDEN_SIZE,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY_SIZE,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_checkpoint(directory):
    """Write the checkpoint, and return its weights."""
    (directory / "config.json").write_text(json.dumps(CONFIG))
    _write_tokenizer(directory)
    torch.manual_seed(0)
    weights = {
        name: (torch.randn(shape) / shape[-1] ** 0.5 + ("norm.w" in name)).bfloat16()
        for name, shape in _list_weight_shapes()
    }
    for shard in range(3):
        shard_weights = dict(list(weights.items())[shard::3])
        save_file(shard_weights, directory / f"model-0000{shard + 1}-of-00003.safetensors")
    return {name: weight.float() for name, weight in weights.items()}


def _write_tokenizer(directory):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(
            [f"[INST] {PROMPT} [/INST]", *(c.sentence for c in SCHEMA.concepts)]
        ),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (directory / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_bos_token": True}
    (directory / "tokenizer_config.json").write_text(json.dumps({**settings, "pad_token": "<unk>"}))


def _list_weight_shapes():
    def with_bias(name, *shape):
        return [(f"{name}.weight", shape), (f"{name}.bias", shape[:1])]

    yield "model.embed_tokens.weight", (VOCABULARY_SIZE, TEXT_HIDDEN_SIZE)
    yield "lm_head.weight", (VOCABULARY_SIZE, TEXT_HIDDEN_SIZE)
    yield "model.norm.weight", (TEXT_HIDDEN_SIZE,)
    for layer in ("model.layers.0.", "model.layers.1."):
        for name, rows in {
            "q": TEXT_HIDDEN_SIZE,
            "k": TEXT_HIDDEN_SIZE // 2,
            "v": TEXT_HIDDEN_SIZE // 2,
            "o": TEXT_HIDDEN_SIZE,
        }.items():
            yield f"{layer}self_attn.{name}_proj.weight", (rows, TEXT_HIDDEN_SIZE)
        for name, shape in {
            "gate": (48, TEXT_HIDDEN_SIZE),
            "up": (48, TEXT_HIDDEN_SIZE),
            "down": (TEXT_HIDDEN_SIZE, 48),
        }.items():
            yield f"{layer}mlp.{name}_proj.weight", shape
        for name in ("input", "post_attention"):
            yield f"{layer}{name}_layernorm.weight", (TEXT_HIDDEN_SIZE,)
    yield from with_bias("model.mm_projector.0", TEXT_HIDDEN_SIZE, VISION_HIDDEN_SIZE)
    yield from with_bias("model.mm_projector.2", TEXT_HIDDEN_SIZE, TEXT_HIDDEN_SIZE)
    yield f"{VISION_PREFIX}embeddings.class_embedding", (VISION_HIDDEN_SIZE,)
    yield (
        f"{VISION_PREFIX}embeddings.patch_embedding.weight",
        (VISION_HIDDEN_SIZE, 3, PATCH_SIZE, PATCH_SIZE),
    )
    yield (
        f"{VISION_PREFIX}embeddings.position_embedding.weight",
        ((IMAGE_SIZE // PATCH_SIZE) ** 2 + 1, VISION_HIDDEN_SIZE),
    )
    yield from with_bias(f"{VISION_PREFIX}pre_layrnorm", VISION_HIDDEN_SIZE) + with_bias(
        f"{VISION_PREFIX}post_layernorm", VISION_HIDDEN_SIZE
    )
    for layer in (f"{VISION_PREFIX}encoder.layers.{number}." for number in range(3)):
        for name in ("q", "k", "v", "out"):
            yield from with_bias(
                f"{layer}self_attn.{name}_proj", VISION_HIDDEN_SIZE, VISION_HIDDEN_SIZE
            )
        yield from with_bias(f"{layer}mlp.fc1", 64, VISION_HIDDEN_SIZE) + with_bias(
            f"{layer}mlp.fc2", VISION_HIDDEN_SIZE, 64
        )
        yield from with_bias(f"{layer}layer_norm1", VISION_HIDDEN_SIZE) + with_bias(
            f"{layer}layer_norm2", VISION_HIDDEN_SIZE
        )


def forward(directory, weights, pixels, prompt, completion):
    """Return the logits at each position of `[INST] <image>\\nprompt [/INST] completion`."""
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(directory / "tokenizer.model"))
    before = [tokenizer.bos_id(), *tokenizer.encode("[INST] ")]
    after = tokenizer.encode(f"\n{prompt} [/INST] {completion}")
    table, model = weights["model.embed_tokens.weight"], _ReferenceModel(weights)
    image = model.linear("model.mm_projector.0", model.clip(pixels))
    image = model.linear("model.mm_projector.2", functional.gelu(image))
    return model.mistral(torch.cat([table[before], image, table[after]]))


class _ReferenceModel:
    def __init__(self, weights):
        self.weights = weights

    def clip(self, pixels):
        """The patches' states before the last layer."""
        mean = torch.tensor([0.48145466, 0.4578275, 0.40821073])
        deviation = torch.tensor([0.26862954, 0.26130258, 0.27577711])
        image = ((torch.tensor(pixels) / 255 - mean) / deviation).permute(2, 0, 1)
        start, filters, positions = (
            self.weights[f"{VISION_PREFIX}embeddings.{name}"]
            for name in ("class_embedding", "patch_embedding.weight", "position_embedding.weight")
        )
        x = (
            torch.cat(
                [start[None], functional.conv2d(image, filters, stride=PATCH_SIZE).flatten(1).T]
            )
            + positions
        )
        x = self.layer_norm(f"{VISION_PREFIX}pre_layrnorm", x)
        for layer in (f"{VISION_PREFIX}encoder.layers.{number}." for number in range(2)):
            q, k, v = self.heads(layer, self.layer_norm(f"{layer}layer_norm1", x), 64)
            x = x + self.linear(f"{layer}self_attn.out_proj", _attend(q, k, v))
            inner = self.linear(f"{layer}mlp.fc1", self.layer_norm(f"{layer}layer_norm2", x))
            x = x + self.linear(f"{layer}mlp.fc2", inner * torch.sigmoid(1.702 * inner))
        return x[1:]

    def mistral(self, x):
        for layer in ("model.layers.0.", "model.layers.1."):
            q, k, v = self.heads(
                layer, self.rms_norm(f"{layer}input_layernorm", x), TEXT_HIDDEN_SIZE // 4
            )
            attended = _attend(
                _apply_rotary_embedding(q),
                _apply_rotary_embedding(k),
                v,
                is_causal=True,
                enable_gqa=True,
            )
            x = x + self.linear(f"{layer}self_attn.o_proj", attended)
            y = self.rms_norm(f"{layer}post_attention_layernorm", x)
            gate, up = (self.linear(f"{layer}mlp.{name}_proj", y) for name in ("gate", "up"))
            x = x + self.linear(f"{layer}mlp.down_proj", functional.silu(gate) * up)
        return self.linear("lm_head", self.rms_norm("model.norm", x))

    def heads(self, layer, x, width):
        projected = (self.linear(f"{layer}self_attn.{name}_proj", x) for name in "qkv")
        return [part.unflatten(1, (-1, width)).transpose(0, 1) for part in projected]

    def linear(self, name, x):
        return functional.linear(
            x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        )

    def layer_norm(self, name, x):
        scale, shift = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, [VISION_HIDDEN_SIZE], scale, shift)

    def rms_norm(self, name, x):
        return functional.rms_norm(
            x, [TEXT_HIDDEN_SIZE], self.weights[f"{name}.weight"], CONFIG["rms_norm_eps"]
        )


def _attend(q, k, v, **options):
    return functional.scaled_dot_product_attention(q, k, v, **options).transpose(0, 1).flatten(1)


def _apply_rotary_embedding(heads):
    left, right = heads.chunk(2, dim=-1)
    frequencies = CONFIG["rope_theta"] ** -(torch.arange(left.shape[-1]) / left.shape[-1])
    angles = torch.arange(heads.shape[1])[:, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([left * cos - right * sin, right * cos + left * sin], dim=-1)
