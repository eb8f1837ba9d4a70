"""The tagger network, and its export to an ONNX graph with 8-bit weights.

It tags each token as a subject or a term, links terms to subjects, and looks up each pair's claim.
"""

import io
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.quant_utils import add_pre_process_metadata
from torch import Tensor, nn
from transformers import AutoConfig, BertConfig, BertModel

from langcbm.bottleneck.distilled import WordPieceTokenizer, list_output_claims
from langcbm.bottleneck.onnx_session import OPSET
from langcbm.errors import LangCBMError
from langcbm.training.distillation.english import Stance
from langcbm.training.distillation.lexicon import Lexicon

_LINK_WIDTH = 64
_INITIAL_HINT_LOGIT = 6.0  # the logit that a gazetteer tag adds to its class before training
_MAX_LINK_DISTANCE = 12  # relative word positions are clipped to this


class TaggerOutput(NamedTuple):
    """Logits for each token of (batch, tokens)."""

    subject: Tensor
    """(batch, tokens, subject classes). The first token represents the implicit subject."""
    term: Tensor
    """(batch, tokens, term classes)."""
    stance: Tensor
    """(batch, tokens, 3)."""
    link: Tensor
    """(batch, tokens, tokens): whether the first is a term of the second."""


class Tagger(nn.Module):
    continues: Tensor
    pairs: Tensor

    def __init__(self, encoder: BertModel, tokenizer: WordPieceTokenizer, lexicon: Lexicon) -> None:
        super().__init__()
        self.encoder = encoder
        width = encoder.config.hidden_size
        self.heads = nn.ModuleDict(
            {
                "subject": nn.Linear(width, max(lexicon.subject_classes.values()) + 1),
                "term": nn.Linear(width, max(lexicon.term_classes.values()) + 1),
                "trust": nn.Linear(width, 2),
                "stance": nn.Linear(width, len(Stance)),
                "source": nn.Linear(width, _LINK_WIDTH),
                "target": nn.Linear(width, _LINK_WIDTH),
                "distance": nn.Linear(width, 2 * _MAX_LINK_DISTANCE + 1),
            }
        )
        # The encoder receives a word's role but not its class, so that it generalizes across
        # classes. The 3 roles: outside any known phrase, inside one, or one of its key words.
        self.roles = nn.Parameter(torch.zeros(2, 3, width))
        tokens = sorted(tokenizer.vocabulary, key=tokenizer.vocabulary.__getitem__)
        self.register_buffer("continues", torch.tensor([t.startswith("##") for t in tokens]))
        self.claim_indices = {
            claim: i for i, claim in enumerate(list_output_claims(lexicon.schema.concepts))
        }
        pairs = {
            (
                lexicon.subject_classes[subject],
                lexicon.term_classes[term],
                int(Stance.AFFIRMED if is_affirmed else Stance.DENIED),
                self.claim_indices[claim],
            )
            for (subject, term, is_affirmed), claim in lexicon.claims_by_assertion.items()
        }
        self.register_buffer("pairs", torch.tensor(sorted(pairs)).T.contiguous())

    def forward(self, tokens: Tensor, hints: Tensor) -> Tensor:
        """Return probabilities (claims,) from `tokens` (tokens,) and `hints` (tokens, 2)."""
        return self.compute_claim_probabilities(self.tag_tokens(tokens[None], hints[None]))[0]

    def tag_tokens(self, tokens: Tensor, hints: Tensor, mask: Tensor | None = None) -> TaggerOutput:
        roles = (hints[..., None].clamp(max=2) == torch.arange(3)).flatten(2).float()
        inputs = self.encoder.embeddings.word_embeddings(tokens) + roles @ self.roles.flatten(0, 1)
        states = self.encoder(inputs_embeds=inputs, attention_mask=mask).last_hidden_state
        # A word's pieces share one state, so that they cannot disagree.
        word_indices = (~self.continues[tokens]).long().cumsum(1)
        distance = word_indices[:, None, :] - word_indices[:, :, None]
        is_same_word = (distance == 0).to(states.dtype)
        states = is_same_word @ states / is_same_word.sum(2, keepdim=True)
        logits = {name: head(states).float() for name, head in self.heads.items()}
        for index, name in enumerate(("subject", "term")):
            is_hinted = hints[..., index, None] - 1 == torch.arange(logits[name].shape[2])
            logits[name] = logits[name] + is_hinted * (
                _INITIAL_HINT_LOGIT + logits["trust"][..., index, None]
            )
        link = logits["source"] @ logits["target"].transpose(1, 2) / _LINK_WIDTH**0.5
        link = link + logits["distance"].gather(
            2, distance.clamp(-_MAX_LINK_DISTANCE, _MAX_LINK_DISTANCE) + _MAX_LINK_DISTANCE
        )
        return TaggerOutput(logits["subject"], logits["term"], logits["stance"], link)

    def compute_claim_probabilities(self, output: TaggerOutput) -> Tensor:
        """Return shape (batch, claims). The sentences must have no padding.

        A token's probability of a claim is the sum, over the pairs that make that claim, of
        P(it is the term) P(it has the stance) P(it is linked to the subject).
        """
        subject, term, stance, claim = self.pairs.unbind()
        linked = output.link.sigmoid()[..., None] * output.subject.softmax(2)[:, None]
        probabilities = (
            linked.amax(2).index_select(2, subject)
            * output.term.softmax(2).index_select(2, term)
            * output.stance.softmax(2).index_select(2, stance)
        )
        totals = probabilities.new_zeros(
            probabilities.shape[0], probabilities.shape[1], len(self.claim_indices)
        )
        totals = totals.scatter_add(2, claim.expand_as(probabilities), probabilities)
        return totals[:, 1:-1].amax(1).clamp(max=1)


def load_encoder(directory: Path, layer_count: int) -> tuple[BertModel, WordPieceTokenizer]:
    """Load the first `layer_count` layers.

    The word embeddings are frozen, so that words unseen in training stay close to those seen.
    """
    try:
        config = AutoConfig.from_pretrained(directory)
        if not isinstance(config, BertConfig) or not (directory / "tokenizer.json").is_file():
            raise ValueError("it must be a BERT model with a tokenizer.json")
        encoder = BertModel.from_pretrained(
            directory, use_safetensors=True, dtype=torch.float32, attn_implementation="eager"
        )
    except (OSError, ValueError) as error:
        raise LangCBMError(f"Cannot use {directory} as extractor.encoder: {error}") from error
    del encoder.encoder.layer[layer_count:]
    encoder.pooler = None
    encoder.embeddings.word_embeddings.requires_grad_(False)
    return encoder, WordPieceTokenizer(directory / "tokenizer.json")


def export_tagger(tagger: Tagger, lexicon: Lexicon, path: Path) -> None:
    """Export `tokens` and `hints` to `probabilities`, with the gazetteer as metadata."""
    traced = io.BytesIO()
    # The newer exporter takes longer than training on a small schema, and records source paths.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            tagger,
            (torch.arange(8), torch.zeros(8, 2, dtype=torch.long)),
            traced,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=["tokens", "hints"],
            output_names=["probabilities"],
            dynamic_axes={"tokens": {0: "length"}, "hints": {0: "length"}},
        )
    model = onnx.load_from_string(traced.getvalue())
    metadata = {
        "concepts": [c.name for c in lexicon.schema.concepts],
        "glossary": lexicon.build_gazetteer_entries(),
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    # Mark the graph as preprocessed, or the quantizer logs a warning.
    add_pre_process_metadata(model)
    # With the full 8 bits, sums overflow on processors that have no VNNI.
    quantize_dynamic(
        model,
        path,
        ["MatMul", "Gather"],
        per_channel=True,
        reduce_range=True,
        weight_type=QuantType.QInt8,
    )
