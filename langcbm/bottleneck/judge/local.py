"""Entailment scorers that read the logits of a local Hugging Face model, without generating."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from langcbm.bottleneck.judge.hypotheses import (
    JudgeRequest,
    build_judge_messages,
    format_judge_prompt,
)
from langcbm.errors import LangCBMError
from langcbm.vlm.hardware import disable_malloc_trim, get_device, get_dtype

_HYPOTHESIS_BATCH_SIZE = 32


class LocalScorer(ABC):
    """Batches the hypotheses of one statement at a time.

    Floating-point rounding depends on the batch shape, so mixing statements would let one change
    the judgment of another.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer

    @torch.inference_mode()
    def score_requests(self, requests: Sequence[JudgeRequest]) -> Iterator[list[float]]:
        for request in requests:
            hypotheses = [hypothesis.text for hypothesis in request.hypotheses]
            by_length, scores = sorted(hypotheses, key=len), []
            for start in range(0, len(by_length), _HYPOTHESIS_BATCH_SIZE):
                scores += self.score_hypotheses(
                    request.premise, by_length[start : start + _HYPOTHESIS_BATCH_SIZE]
                ).tolist()
            probability = dict(zip(by_length, scores, strict=True))
            yield [probability[hypothesis] for hypothesis in hypotheses]

    @abstractmethod
    def score_hypotheses(self, premise: str, hypotheses: list[str]) -> Tensor:
        """Return the probability that `premise` entails each hypothesis."""


class NliScorer(LocalScorer):
    """A classifier trained on natural language inference, which needs no prompt."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        labels = {label.lower(): int(index) for index, label in model.config.id2label.items()}
        if "entailment" not in labels:
            raise ValueError("it is a classifier with no `entailment` label")
        self._entailment_index = labels["entailment"]

    def score_hypotheses(self, premise: str, hypotheses: list[str]) -> Tensor:
        pairs = self.tokenizer(
            [premise] * len(hypotheses), hypotheses, padding=True, return_tensors="pt"
        )
        logits: Tensor = self.model(**pairs.to(self.model.device)).logits
        return logits.float().softmax(-1)[:, self._entailment_index]


class InstructionScorer(LocalScorer):
    """An instruction-tuned model, whose first completion token is yes or no."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        variants = tokenizer(["yes", "Yes", " yes", " Yes"], add_special_tokens=False)
        self._yes_token_ids = sorted({ids[0] for ids in variants["input_ids"] if len(ids) == 1})
        if not self._yes_token_ids:
            raise ValueError("its tokenizer has no token for yes")

    @abstractmethod
    def encode_prompt(self, premise: str, hypothesis: str) -> list[int]: ...

    @abstractmethod
    def compute_first_token_logits(self, prompts: list[list[int]]) -> Tensor:
        """Return the logits of each completion's first token, of shape (prompts, vocabulary)."""

    def score_hypotheses(self, premise: str, hypotheses: list[str]) -> Tensor:
        """Normalize over the whole vocabulary, so that a token other than yes counts as no."""
        logits = self.compute_first_token_logits(
            [self.encode_prompt(premise, hypothesis) for hypothesis in hypotheses]
        )
        return logits.float().softmax(-1)[:, self._yes_token_ids].sum(-1)

    def _pad_rows(self, rows: Sequence[Sequence[int]]) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True).to(self.model.device)


class Seq2SeqScorer(InstructionScorer):
    """An encoder-decoder model. Its encoder is bidirectional, so no prefix can be cached."""

    def encode_prompt(self, premise: str, hypothesis: str) -> list[int]:
        return list(self.tokenizer(format_judge_prompt(premise, hypothesis))["input_ids"])

    def compute_first_token_logits(self, prompts: list[list[int]]) -> Tensor:
        start = self.model.generation_config.decoder_start_token_id
        logits: Tensor = self.model(
            input_ids=self._pad_rows(prompts),
            attention_mask=self._pad_rows([[1] * len(ids) for ids in prompts]),
            decoder_input_ids=self._pad_rows([[start]] * len(prompts)),
            use_cache=False,
        ).logits
        return logits[:, 0]


class ChatScorer(InstructionScorer):
    """A causal model. The KV cache is reused for the instruction, and for each premise."""

    @torch.inference_mode()
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        if tokenizer.chat_template is None:
            raise ValueError("it has no chat template, so it is not an instruction model")
        # The last common token may merge with the start of a statement.
        self._instruction_ids = _find_common_prefix(
            [self.encode_prompt(premise, "") for premise in ("A", "1")]
        )[:-1]
        self._cache = self._extend_cache(None, self._instruction_ids)

    def encode_prompt(self, premise: str, hypothesis: str) -> list[int]:
        encoded = self.tokenizer.apply_chat_template(
            build_judge_messages(premise, hypothesis),
            add_generation_prompt=True,
            return_dict=True,
            enable_thinking=False,
            date_string="1 Jan 2025",  # Llama's template would insert the current date
        )
        return list(encoded["input_ids"])

    def compute_first_token_logits(self, prompts: list[list[int]]) -> Tensor:
        prefix = _find_common_prefix([ids[:-1] for ids in prompts])
        cache = self._extend_cache(deepcopy(self._cache), prefix[len(self._instruction_ids) :])
        rows = torch.arange(len(prompts), device=self.model.device)
        cache.reorder_cache(torch.zeros_like(rows))
        # Causal attention never reaches right padding, so no attention mask is needed.
        suffixes = [ids[len(prefix) :] for ids in prompts]
        last_positions = rows.new_tensor([len(ids) - 1 for ids in suffixes])
        positions, position_indices = last_positions.unique(return_inverse=True)
        logits: Tensor = self.model(
            self._pad_rows(suffixes), cache=cache, logits_to_keep=positions
        ).logits
        return logits[rows, position_indices]

    def _extend_cache(self, cache: Any, ids: list[int]) -> Any:
        output = self.model(self._pad_rows([ids]), cache=cache, use_cache=True, logits_to_keep=1)
        return output.cache


def load_local_scorer(directory: Path) -> LocalScorer:
    """Raises LangCBMError for a model that is neither instruction-tuned nor an NLI classifier."""
    disable_malloc_trim()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        scorer_class, model_class = _select_classes(config)
        model = model_class.from_pretrained(directory, dtype=get_dtype(), use_safetensors=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        return scorer_class(model.to(get_device()), tokenizer)
    except (OSError, ValueError) as error:
        raise LangCBMError(f"Cannot use the judge in {directory}: {error}") from error


def _select_classes(config: Any) -> tuple[type[LocalScorer], Any]:
    if any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return NliScorer, transformers.AutoModelForSequenceClassification
    if config.is_encoder_decoder:
        return Seq2SeqScorer, transformers.AutoModelForSeq2SeqLM
    return ChatScorer, transformers.AutoModelForCausalLM


def _find_common_prefix(rows: list[list[int]]) -> list[int]:
    common_columns = takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
    return [column[0] for column in common_columns]
