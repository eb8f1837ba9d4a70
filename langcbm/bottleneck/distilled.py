"""The distilled matcher: a small BERT encoder that matches free-form statements on onnxruntime.

Its inputs are a statement's WordPiece tokens and, for each token, a gazetteer tag that marks the
schema's subjects and terms. `langcbm.training.distillation` trains it.
"""

import json
import re
import string
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from langcbm.bottleneck.onnx_session import OnnxSession
from langcbm.concepts.claims import Claim, Claims
from langcbm.concepts.schema import Concept, Schema
from langcbm.concepts.statements import normalize_statement

ENCODER_FILENAME = "extractor-encoder.onnx"
TOKENIZER_FILENAME = "extractor-tokenizer.json"
MAX_STATEMENT_TOKENS = 64

_WORD = re.compile(r"['’]s\b|\w+|[^\w\s]")
_STOP_WORDS = frozenset({"a", "an", "the", "its", "their", "'s", "’s", "-", "distinct", "separate"})
_SUFFIX = re.compile(r"(?<=\w{3})(?:i?ness|ish|ing|i?e[ds]|(?<=e)d|(?<!s)s|[ey])$")
_DOUBLED_CONSONANT = re.compile(r"([dgnprt])\1$")


class GazetteerTag(NamedTuple):
    """A word's subject class and term class, each plus 1. 0 marks a word in no known phrase."""

    subject: int = 0
    term: int = 0


GazetteerEntry = tuple[str, Sequence[Sequence[int]]]
"""A phrase, and the `GazetteerTag` of each of its words."""


class Gazetteer:
    """Tags phrases by longest match: "light blue" before "blue", "red cell" before "cell"."""

    def __init__(self, entries: Iterable[GazetteerEntry]) -> None:
        self._tags_by_words: dict[tuple[str, ...], list[GazetteerTag]] = {}
        self._tags_by_stems: dict[tuple[str, ...], list[GazetteerTag]] = {}
        for phrase, tag_values in entries:
            words = split_words(phrase)
            indices = _find_content_indices(words)
            tags = [GazetteerTag(*tag_values[i]) for i in indices]
            self._tags_by_words.setdefault(tuple(words[i] for i in indices), tags)
            self._tags_by_stems.setdefault(tuple(stem_word(words[i]) for i in indices), tags)
        self._max_phrase_length = max(map(len, self._tags_by_words))

    def tag_words(self, words: Sequence[str]) -> list[GazetteerTag]:
        tags = [GazetteerTag()] * len(words)
        indices = _find_content_indices(words)
        content_words = tuple(words[i] for i in indices)
        stems = tuple(map(stem_word, content_words))
        start = 0
        while start < len(indices):
            phrase_tags = self._match_longest_prefix(content_words[start:], stems[start:])
            for index, tag in zip(indices[start:], phrase_tags, strict=False):
                tags[index] = tag
            start += len(phrase_tags)
        return tags

    def _match_longest_prefix(
        self, content_words: tuple[str, ...], stems: tuple[str, ...]
    ) -> list[GazetteerTag]:
        for length in range(min(self._max_phrase_length, len(content_words)), 0, -1):
            if tags := self._tags_by_words.get(content_words[:length]) or self._tags_by_stems.get(
                stems[:length]
            ):
                return tags
        return [GazetteerTag()]


def split_words(text: str) -> list[str]:
    return _WORD.findall(text)


def stem_word(word: str) -> str:
    """Return a stem that equates "bellied" and "belly", "reddish" and "red", and so on."""
    return _DOUBLED_CONSONANT.sub(
        r"\1", _SUFFIX.sub("", word.replace("olour", "olor").replace("gray", "grey"))
    )


def _find_content_indices(words: Sequence[str]) -> list[int]:
    return [index for index, word in enumerate(words) if word not in _STOP_WORDS]


class WordPieceEncoding(NamedTuple):
    ids: list[int]
    word_ids: list[int | None]
    """For each token, the index of its word."""


class WordPieceTokenizer:
    """BERT's tokenizer. The `tokenizers` library would add 10% to the base install's size."""

    def __init__(self, path: Path) -> None:
        """`path` is a `tokenizer.json` file."""
        self.vocabulary: dict[str, int] = json.loads(path.read_bytes())["model"]["vocab"]

    def encode(self, words: Sequence[str]) -> WordPieceEncoding:
        """Encode lowercase `words`. Special tokens among them are treated as plain text."""
        pieces = [
            (piece, index)
            for index, word in enumerate(words)
            for part in "".join(
                map(_normalize_character, unicodedata.normalize("NFD", word))
            ).split()
            for piece in self._split_pieces(part)
        ]
        tokens = [("[CLS]", None), *pieces, ("[SEP]", None)]
        return WordPieceEncoding(
            [self.vocabulary[piece] for piece, _ in tokens], [i for _, i in tokens]
        )

    def _split_pieces(self, word: str) -> list[str]:
        """Split `word` greedily, taking the longest prefix in the vocabulary at each step."""
        pieces: list[str] = []
        while word:
            prefix = "##" if pieces else ""
            lengths = (n for n in range(len(word), 0, -1) if prefix + word[:n] in self.vocabulary)
            length = next(lengths, 0)
            if not length:
                return ["[UNK]"]
            pieces.append(prefix + word[:length])
            word = word[length:]
        return pieces


def _normalize_character(character: str) -> str:
    """Drop accents, and surround punctuation and CJK characters with spaces."""
    category = unicodedata.category(character)
    if category in ("Mn", "Cf"):
        return ""
    is_separate_word = (
        category[0] == "P" or character in string.punctuation or "\u4e00" <= character <= "\u9fff"
    )
    return f" {character} " if is_separate_word else character


def list_output_claims(concepts: Sequence[Concept]) -> list[Claim]:
    """Return the claim that corresponds to each output of the graph."""
    return [(concept, is_affirmed) for concept in concepts for is_affirmed in (True, False)]


def encode_statement(
    words: Sequence[str], tokenizer: WordPieceTokenizer, gazetteer: Gazetteer
) -> tuple[WordPieceEncoding, list[GazetteerTag]]:
    """Return the encoder's inputs: the tokens, and for each token the tag of its word."""
    encoding, tags = tokenizer.encode(words), gazetteer.tag_words(words)
    return encoding, [
        GazetteerTag() if index is None else tags[index] for index in encoding.word_ids
    ]


class DistilledMatcher:
    """A `StatementMatcher` that makes each claim whose probability reaches `threshold`."""

    def __init__(self, directory: Path, schema: Schema, threshold: float) -> None:
        self._tokenizer = WordPieceTokenizer(directory / TOKENIZER_FILENAME)
        self._session = OnnxSession((directory / ENCODER_FILENAME).read_bytes())
        metadata = self._session.get_modelmeta().custom_metadata_map
        self._gazetteer = Gazetteer(json.loads(metadata["glossary"]))
        self._threshold = threshold
        by_name = {concept.name: concept for concept in schema.concepts}
        self._claims = list_output_claims(
            [by_name[name] for name in self._session.get_metadata_list("concepts")]
        )

    def match_statements(self, statements: Sequence[str]) -> Claims:
        # No batching: dynamic quantization would let statements in a batch affect each other.
        return {
            statement: self._match_statement(normalize_statement(statement))
            for statement in statements
        }

    def _match_statement(self, text: str) -> tuple[Claim, ...]:
        encoding, tags = encode_statement(split_words(text), self._tokenizer, self._gazetteer)
        if "?" in text or not 2 < len(tags) <= MAX_STATEMENT_TOKENS:
            return ()
        inputs = {"tokens": np.array(encoding.ids, np.int64), "hints": np.array(tags, np.int64)}
        (probabilities,) = self._session.run(None, inputs)
        return tuple(self._claims[i] for i in np.flatnonzero(probabilities >= self._threshold))
