"""Loads the grammar, thesaurus and word lists from the TOML files in this directory."""

import re
import tomllib
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any


class Stance(IntEnum):
    """Whether a sentence affirms a term, denies it, or does neither."""

    AFFIRMED = 0
    DENIED = 1
    UNCERTAIN = 2


def _read_toml(filename: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(filename).read_text(encoding="utf-8"))


def _build_grammar_rules(grammar: Mapping[str, Any]) -> dict[Stance, dict[str, str]]:
    common = {name: rule for table in grammar["common"].values() for name, rule in table.items()}
    return {stance: common | grammar["stances"][stance.name.lower()] for stance in Stance}


def _parse_families(texts: Mapping[str, str]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return the synonyms of each head word, and the words of each family."""
    synonyms: dict[str, list[str]] = {}
    families: dict[str, list[str]] = {}
    for family, text in texts.items():
        for line in text.splitlines():
            heads, others = (part.strip().split(", ") for part in line.split(":"))
            words = [word for word in heads + others if word]
            families.setdefault(family, []).extend(words)
            for head in heads:
                synonyms.setdefault(head, []).extend(word for word in words if word != head)
    return synonyms, families


GRAMMAR_RULES = _build_grammar_rules(_read_toml("grammar.toml"))

_WORD_LISTS = _read_toml("word_lists.toml")
FUNCTION_WORDS: frozenset[str] = frozenset(_WORD_LISTS["function_words"])
IMPLICIT_SUBJECT_WORDS: list[str] = _WORD_LISTS["implicit_subjects"]
ZERO_WORDS: list[str] = _WORD_LISTS["zero_words"]
DEFAULT_ASPECTS: list[str] = _WORD_LISTS["default_aspects"]
ASPECTS: dict[str, list[str]] = _WORD_LISTS["aspects"]
FREQUENCY_ADVERBS: dict[str, str] = _WORD_LISTS["frequency_adverbs"]

_THESAURUS = _read_toml("thesaurus.toml")
_SYNONYMS, WORD_FAMILIES = _parse_families(_THESAURUS["families"])
_COLOR_NOUNS: dict[str, list[str]] = _THESAURUS["colour_nouns"]
_SIMILES: dict[str, list[str]] = _THESAURUS["similes"]
_HEAD_WORD = re.compile(rf"\b(?:{'|'.join(sorted(_SYNONYMS, key=len, reverse=True))})\b")
_SHAPE_SIMILE = re.compile(r"([a-z]+) (?:shaped|like)|shaped like an? ([a-z ]+)")


def generate_synonyms(phrase: str) -> list[str]:
    """Return the variants of `phrase` that have up to two head words replaced by synonyms."""
    if shape := _SHAPE_SIMILE.fullmatch(phrase):
        similes = [template.format(shape[1] or shape[2]) for template in _SIMILES["shape"]]
        return [variant for variant in similes + _SYNONYMS.get(phrase, []) if variant != phrase]
    variants = [phrase]
    for head in list(_HEAD_WORD.finditer(phrase))[:2][::-1]:
        variants += [
            text[: head.start()] + synonym + text[head.end() :]
            for text in variants
            for synonym in _SYNONYMS[head[0]]
        ]
    return variants[1:] + _generate_shades(phrase)


def _generate_shades(color: str) -> list[str]:
    """Return phrases such as "slate grey", "ash grey" and "the colour of ash"."""
    if color not in WORD_FAMILIES["colour"] or color not in _SYNONYMS:
        return []
    nouns = _COLOR_NOUNS.get(color.replace("gray", "grey"), [])
    modifiers = [word for word in _SYNONYMS[color] if word.isalpha() and not word.endswith("ish")]
    shades = [f"{modifier} {color}" for modifier in modifiers + nouns]
    return shades + [template.format(noun) for noun in nouns for template in _SIMILES["colour"]]


def find_word_family(phrase: str) -> list[str]:
    """Return the first family that contains a word of `phrase`, such as all the colours."""
    families = (words for name, words in WORD_FAMILIES.items() if name not in ("shade", "other"))
    return next((words for words in families if {phrase, *phrase.split()}.intersection(words)), [])
