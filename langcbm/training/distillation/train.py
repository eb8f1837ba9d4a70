"""Trains the tagger on generated sentences, and on pseudo-labels from the judge.

A small judge makes errors, so a judgment becomes a pseudo-label only where the lexicon has no
interpretation of the sentence.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm
from transformers import get_wsd_schedule

from langcbm.bottleneck.distilled import (
    MAX_STATEMENT_TOKENS,
    Gazetteer,
    GazetteerTag,
    WordPieceTokenizer,
    encode_statement,
    split_words,
)
from langcbm.bottleneck.judge.hypotheses import is_hedged, is_negated
from langcbm.concepts.claims import Claim, Claims
from langcbm.concepts.schema import Schema
from langcbm.concepts.statements import normalize_statement
from langcbm.training.distillation.lexicon import (
    IMPLICIT_SUBJECT,
    OTHER_CLASS,
    Lexicon,
    negate_concept,
)
from langcbm.training.distillation.phrases import Mention, Phrase
from langcbm.training.distillation.sentences import SentenceGenerator
from langcbm.training.distillation.tagger import Tagger, TaggerOutput
from langcbm.training.settings import ExtractorSettings
from langcbm.vlm.hardware import get_dtype, has_cuda

_BATCH_SIZE = 32
_IGNORE_INDEX = -100
_BATCHES_PER_POOL = (
    16  # sentences are sorted by length across this many batches, to minimize padding
)
_HEAD_LEARNING_RATE_FACTOR = (
    10  # the heads are randomly initialized, so they need a higher learning rate
)
_PSEUDO_LABEL_WEIGHT = 0.1


class _TaggerBatch(NamedTuple):
    """Shapes are (batch, tokens); `hints` has a last axis of 2, and `link` one of tokens."""

    tokens: Tensor
    mask: Tensor
    subject: Tensor
    term: Tensor
    stance: Tensor
    hints: Tensor
    link: Tensor


@dataclass(frozen=True, slots=True)
class _EncodedSentence:
    tokens: list[int]
    hints: list[GazetteerTag]
    mentions: list[Mention | None]


@dataclass(frozen=True, slots=True)
class PseudoLabel:
    text: str
    claims: tuple[Claim, ...]


def select_pseudo_labels(judgments: Claims, lexicon: Lexicon) -> list[PseudoLabel]:
    """Keep a claim if its statement has a subject of the group, but none of the group's terms."""
    subjects, terms = defaultdict(set), defaultdict(set)
    for (subject, term, _), (concept, _) in lexicon.claims_by_assertion.items():
        subjects[concept.group].add(subject)
        terms[concept.group].add(term)
    pseudo_labels = []
    for statement in sorted(judgments):
        text = normalize_statement(statement)
        padded_text = f" {' '.join(re.sub(r'[,()]', ' ', text).split())} "
        claims = [
            (concept, True) if is_affirmed else negate_concept(lexicon.schema, concept)
            for concept, is_affirmed in judgments[statement]
            if (is_affirmed or is_negated(text))
            and any(f" {subject} " in padded_text for subject in subjects[concept.group])
            and not any(f" {term} " in padded_text for term in terms[concept.group])
        ]
        groups = [concept.group for concept, _ in claims]
        unambiguous = tuple(claim for claim in claims if groups.count(claim[0].group) == 1)
        if unambiguous and not is_hedged(text):
            pseudo_labels.append(PseudoLabel(text, unambiguous))
    return pseudo_labels


def train_tagger(
    tagger: Tagger,
    tokenizer: WordPieceTokenizer,
    lexicon: Lexicon,
    pseudo_labels: Sequence[PseudoLabel],
    settings: ExtractorSettings,
) -> None:
    """Train on the CPU. Dropout is off, since every generated sentence is used only once."""
    steps = settings.steps or _compute_default_steps(lexicon.schema)
    ids = tokenizer.vocabulary
    vocabulary = sorted(ids, key=ids.__getitem__)
    words = [word for word in vocabulary if word.isascii() and word.isalpha() and len(word) > 3]
    generator = SentenceGenerator(lexicon, words, settings.seed)
    gazetteer = Gazetteer(lexicon.build_gazetteer_entries())
    implicit_subject_class = lexicon.subject_classes.get(IMPLICIT_SUBJECT, OTHER_CLASS)
    batches = _generate_batches(
        generator, tokenizer, gazetteer, implicit_subject_class, settings.seed
    )
    usable_labels = [
        label
        for label in pseudo_labels
        if len(tokenizer.encode(label.text.split()).ids) <= MAX_STATEMENT_TOKENS
    ]
    rng = random.Random(settings.seed)

    encoder_parameters = [weight for weight in tagger.encoder.parameters() if weight.requires_grad]
    head_group: dict[str, Any] = {
        "params": [*tagger.heads.parameters(), tagger.roles],
        "lr": _HEAD_LEARNING_RATE_FACTOR * settings.learning_rate,
    }
    optimizer = torch.optim.AdamW(
        [{"params": encoder_parameters}, head_group],
        settings.learning_rate,
        betas=(0.9, 0.98),
        fused=True,
    )
    schedule = get_wsd_schedule(optimizer, steps // 20, steps * 2 // 3, steps, decay_type="linear")
    use_bfloat16 = not has_cuda() and get_dtype() == torch.bfloat16
    tagger.eval()
    for step, batch in enumerate(tqdm(islice(batches, steps), "distil", steps, disable=None)):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            loss = _compute_tagging_loss(
                tagger.tag_tokens(batch.tokens, batch.hints, batch.mask), batch
            )
            # A pseudo-label has no token labels, so it helps only after links are learned.
            if usable_labels and step >= steps // 3:
                pseudo_label_loss = _compute_pseudo_label_loss(
                    tagger, tokenizer, gazetteer, generator, rng.choice(usable_labels)
                )
                loss = loss + _PSEUDO_LABEL_WEIGHT * pseudo_label_loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(tagger.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def _compute_default_steps(schema: Schema) -> int:
    return min(1400, 440 + 11 * len(schema.concepts))


def _generate_batches(
    generator: SentenceGenerator,
    tokenizer: WordPieceTokenizer,
    gazetteer: Gazetteer,
    implicit_subject_class: int,
    seed: int,
) -> Iterator[_TaggerBatch]:
    """Yield batches of newly generated sentences indefinitely."""
    rng = random.Random(seed)
    while True:
        pool: list[_EncodedSentence] = []
        while len(pool) < _BATCHES_PER_POOL * _BATCH_SIZE:
            encoded = _encode_sentence(generator.generate_sentence(), tokenizer, gazetteer)
            if len(encoded.tokens) <= MAX_STATEMENT_TOKENS:
                pool.append(encoded)
        pool.sort(key=lambda sentence: len(sentence.tokens))
        for index in rng.sample(range(_BATCHES_PER_POOL), _BATCHES_PER_POOL):
            yield _collate_batch(
                pool[index * _BATCH_SIZE : (index + 1) * _BATCH_SIZE], implicit_subject_class
            )


def _encode_sentence(
    phrase: Phrase, tokenizer: WordPieceTokenizer, gazetteer: Gazetteer
) -> _EncodedSentence:
    words: list[tuple[str, Mention | None]] = []
    for piece in phrase:
        if isinstance(piece, Mention):
            words += [(w, piece if w in piece.key_words else None) for w in split_words(piece.text)]
        else:
            words += [(word, None) for word in split_words(piece)]
    if words[0][0] in ("the", "this"):  # as `normalize_statement` does
        del words[0]
    encoding, hints = encode_statement([word for word, _ in words], tokenizer, gazetteer)
    mentions = [None if i is None else words[i][1] for i in encoding.word_ids]
    return _EncodedSentence(encoding.ids, hints, mentions)


def _collate_batch(
    sentences: Sequence[_EncodedSentence], implicit_subject_class: int
) -> _TaggerBatch:
    length = max(len(sentence.tokens) for sentence in sentences)
    rows, links = [], []
    for index, sentence in enumerate(sentences):
        row = [
            (token, 1, OTHER_CLASS, OTHER_CLASS, _IGNORE_INDEX)
            if m is None
            else (token, 1, m.subject, m.term, _IGNORE_INDEX if m.stance is None else int(m.stance))
            for token, m in zip(sentence.tokens, sentence.mentions, strict=True)
        ]
        row[0] = (sentence.tokens[0], 1, implicit_subject_class, OTHER_CLASS, _IGNORE_INDEX)
        rows.append(
            row + [(0, 0, _IGNORE_INDEX, _IGNORE_INDEX, _IGNORE_INDEX)] * (length - len(row))
        )
        for source, term in enumerate(sentence.mentions):
            if term is not None and term.stance is not None:
                targets = [i for i, m in enumerate(sentence.mentions) if m in term.linked_subjects]
                links += [(index, source, target) for target in targets or [0]]
    link = torch.zeros(len(sentences), length, length)
    link[torch.tensor(links, dtype=torch.long).reshape(-1, 3).unbind(1)] = 1
    hints = torch.tensor([s.hints + [GazetteerTag()] * (length - len(s.hints)) for s in sentences])
    return _TaggerBatch._make([*torch.tensor(rows).unbind(2), hints, link])


def _compute_tagging_loss(output: TaggerOutput, batch: _TaggerBatch) -> Tensor:
    """Return the cross-entropy, summed over tokens and averaged over sentences."""
    pairs = (
        (output.subject, batch.subject),
        (output.term, batch.term),
        (output.stance, batch.stance),
    )
    class_loss = sum(
        functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        for logits, targets in pairs
    )
    link_mask = (batch.stance != _IGNORE_INDEX)[:, :, None] * batch.mask[:, None, :]
    link_loss = functional.binary_cross_entropy_with_logits(
        output.link, batch.link, link_mask.float(), reduction="sum"
    )
    return (class_loss + link_loss) / _BATCH_SIZE


def _compute_pseudo_label_loss(
    tagger: Tagger,
    tokenizer: WordPieceTokenizer,
    gazetteer: Gazetteer,
    generator: SentenceGenerator,
    pseudo_label: PseudoLabel,
) -> Tensor:
    """Return the negative log-likelihood that the text makes its claims and its control does not.

    Without the negative control, a pseudo-label for one unknown word would generalize to all.
    """

    def predict_claims(words: list[str]) -> Tensor:
        encoding, hints = encode_statement(words, tokenizer, gazetteer)
        tokens, tags = torch.tensor(encoding.ids), torch.tensor(hints)
        probabilities: Tensor = tagger(tokens[:MAX_STATEMENT_TOKENS], tags[:MAX_STATEMENT_TOKENS])
        return probabilities[[tagger.claim_indices[claim] for claim in pseudo_label.claims]]

    words = split_words(pseudo_label.text)
    control_words = generator.generate_negative_control(words)
    likelihoods = predict_claims(words) * (
        1 if control_words == words else 1 - predict_claims(control_words)
    )
    return -(likelihoods + 1e-9).log().mean()
