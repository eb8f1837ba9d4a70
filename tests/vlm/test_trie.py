import pytest

from langcbm import LangCBMError
from langcbm.concepts.schema import Schema
from langcbm.vlm.trie import SentenceTrie, TokenTrie


class WordLengthTokenizer:
    """Each word is one token, whose id is its length."""

    eos_token_id = 0

    def encode_completions(self, texts):
        return [[len(word) for word in text.split()] for text in texts]


def make_schema(*values):
    group = {"template": "The cell is {value} here.", "values": list(values)}
    return Schema(groups={"size": group})


def test_token_trie_merges_common_prefixes_in_sorted_order():
    trie = TokenTrie([(7, 9), (5,), (7, 8), (7, 9)])
    assert trie.token_ids == [5, 7, 8, 9]
    assert trie.find_nodes((7, 9)) == [0, 2, 4]


def test_attention_mask_shows_prefix_and_ancestors_and_hides_padding():
    position_ids, mask = TokenTrie([(5,), (7, 8), (7, 9)]).build_attention_mask(2, 5)
    assert position_ids[:6].tolist() == [0, 1, 2, 2, 3, 3]
    assert mask.astype(int).tolist() == [
        [1, 0, 0, 0, 0, 0, 0],
        [1, 1, 0, 0, 0, 0, 0],
        [1, 1, 1, 0, 0, 0, 0],
        [1, 1, 0, 1, 0, 0, 0],
        [1, 1, 0, 1, 1, 0, 0],
        [1, 1, 0, 1, 0, 1, 0],
        [1, 1, 0, 0, 0, 0, 0],
    ]


def test_sentence_trie_ends_at_last_branch_node():
    trie = SentenceTrie(WordLengthTokenizer(), make_schema("enormous", "little"))
    assert trie.token_ids == [3, 4, 2]
    assert trie.allowed_token_ids == [[3], [4], [2], [6, 8]]
    assert (trie.branch_nodes, trie.choice_token_ids) == ([3], [6, 8])
    assert trie.sentence_choices == [[False, True], [True, False]]


def test_sentence_trie_rejects_sentences_with_equal_tokens():
    with pytest.raises(LangCBMError, match="cannot tell 'The cell is large here"):
        SentenceTrie(WordLengthTokenizer(), make_schema("large", "small"))
