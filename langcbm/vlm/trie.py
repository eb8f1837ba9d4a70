"""The token trie: many completions of one prefix, laid out for a single forward pass.

Completions with a common prefix share nodes, and each node attends only to its ancestors:

    The -+- cell --- is -+- big
         |               +- small
         +- nucleus --- is -+- round
                            +- light -+- blue
                                      +- green

The trie is plain data that needs no torch. trie_forward.py runs it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from langcbm.concepts.schema import Schema
from langcbm.errors import LangCBMError

TokenPath = tuple[int, ...]


class CompletionTokenizer(Protocol):
    """What `SentenceTrie` needs of a model. `Backbone` implements it."""

    @property
    def eos_token_id(self) -> int: ...

    def encode_completions(self, texts: Sequence[str]) -> list[list[int]]: ...


class TokenTrie:
    """Node 0 is the root, which is the prefix's last token. The others follow in sorted order.

    Attributes:
        token_ids: The token of each node except the root. The order of `paths` has no effect.
    """

    def __init__(self, paths: Iterable[TokenPath]) -> None:
        self._children: dict[tuple[int, int], int] = {}  # (parent node, token id) -> node
        for path in sorted(set(paths)):
            node = 0
            for token_id in path:
                node = self._children.setdefault((node, token_id), len(self._children) + 1)
        self.token_ids = [token_id for _, token_id in self._children]

    def find_nodes(self, path: TokenPath) -> list[int]:
        """Return the root, then the node of each token of `path`."""
        nodes = [0]
        for token_id in path:
            nodes.append(self._children[nodes[-1], token_id])
        return nodes

    def build_attention_mask(
        self, prefix_length: int, padded_node_count: int
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Lay out `prefix_length` causal tokens, then `token_ids` padded to `padded_node_count`.

        Returns:
            The position ids, (length,), and whether each query attends to each key,
            (length, length). Padding attends only to the prefix, and nothing attends to it.
        """
        length = prefix_length + padded_node_count
        nodes = slice(prefix_length, prefix_length + len(self.token_ids))
        position_ids = np.arange(length, dtype=np.int64)
        position_ids[nodes] = prefix_length - 1 + self._ancestor_mask.sum(axis=1)
        mask = np.zeros((length, length), np.bool_)
        mask[:, :prefix_length] = np.tri(length, prefix_length, dtype=np.bool_)
        mask[nodes, nodes] = self._ancestor_mask
        return position_ids, mask

    @cached_property
    def _ancestor_mask(self) -> NDArray[np.bool_]:
        """(nodes, nodes), without the root: whether the column is the row or an ancestor of it."""
        mask = np.eye(1 + len(self.token_ids), dtype=np.bool_)
        for (parent, _), node in self._children.items():
            mask[node] |= mask[parent]
        return mask[1:, 1:]


class SentenceTrie(TokenTrie):
    """The trie of every sentence of a schema.

    At a branch node, the VLM chooses among the tokens that the schema allows. A sentence's score is
    the sum of the log probabilities of its choices. Tokens after a sentence's last branch node do
    not affect that score, so they are not in the trie.

    Attributes:
        allowed_token_ids: For the root and each other node, the tokens that may follow it.
        branch_nodes: The nodes with more than one allowed token.
        choice_token_ids: The allowed tokens of each branch node, concatenated: one for each choice.
        choice_branches: For each choice, its index in `branch_nodes`.
        sentence_choices: (sentences, choices): whether the sentence makes the choice.
    """

    def __init__(self, tokenizer: CompletionTokenizer, schema: Schema) -> None:
        sentences = _tokenize_sentences(tokenizer, schema)
        next_tokens: defaultdict[TokenPath, set[int]] = defaultdict(set)
        for sentence in sentences:
            for depth, token_id in enumerate(sentence):
                next_tokens[sentence[:depth]].add(token_id)
        branches = sorted(path for path, token_ids in next_tokens.items() if len(token_ids) > 1)
        super().__init__(branches)

        node_paths = sorted({path[:depth] for path in branches for depth in range(len(path) + 1)})
        choices = [(*path, token_id) for path in branches for token_id in sorted(next_tokens[path])]
        self.schema = schema
        self.allowed_token_ids = [sorted(next_tokens[path]) for path in node_paths]
        self.branch_nodes = [self.find_nodes(path)[-1] for path in branches]
        self.choice_token_ids = [choice[-1] for choice in choices]
        self.choice_branches = [branches.index(choice[:-1]) for choice in choices]
        self.sentence_choices = [
            [sentence[: len(choice)] == choice for choice in choices] for sentence in sentences
        ]


def _tokenize_sentences(tokenizer: CompletionTokenizer, schema: Schema) -> list[TokenPath]:
    """Tokenize each concept's sentence and append EOS, so that none is a prefix of another."""
    prefix = schema.format_prefix([])
    (prefix_ids, *encoded) = tokenizer.encode_completions(
        [prefix, *(f"{prefix} {concept.sentence}".lstrip() for concept in schema.concepts)]
    )
    paths = [(*ids[len(prefix_ids) :], tokenizer.eos_token_id) for ids in encoded]
    for concept, path in zip(schema.concepts, paths, strict=True):
        if paths.count(path) > 1:
            raise LangCBMError(
                f"The model's tokenizer cannot tell {concept.sentence!r} from another sentence."
            )
    return paths
