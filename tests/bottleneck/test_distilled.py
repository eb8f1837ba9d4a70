import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from langcbm.bottleneck.distilled import WordPieceTokenizer
from tests.tiny_encoder import make_encoder

FRAGMENTS = [
    "blue",
    "light",
    "spots",
    "é",
    "ß",
    "q",
    "7",
    " ",
    "-",
    ".",
    "'",
    "_",
    "+",
    "’",
    "°",
    "赤",
]


@pytest.fixture(scope="module")
def tokenizer_path(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder")) / "tokenizer.json"


@given(words=st.lists(st.lists(st.sampled_from(FRAGMENTS), min_size=1).map("".join), max_size=6))
def test_wordpiece_tokenizer_matches_tokenizers_library(tokenizer_path, words):
    expected = Tokenizer.from_file(str(tokenizer_path)).encode(words, is_pretokenized=True)
    assert WordPieceTokenizer(tokenizer_path).encode(words) == (expected.ids, expected.word_ids)
