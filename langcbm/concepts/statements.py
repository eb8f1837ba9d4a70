"""Splits a description into statements, normalizes them, and generates their negations."""

import re
import unicodedata

# A sentence ends at a newline, or at punctuation before whitespace or a new word (`blue.The`).
_SENTENCE = re.compile(
    r"(?=\S)[^.!?;\n]*+(?:[.!?;](?!\s|(?<=[a-z].)[A-Z][a-z])[^.!?;\n]*+)*+[.!?;]?"
)
_ITEM_END = re.compile(r"\s*(?:[,;\n]|\.(?:\s|$))\s*")
# A hyphen between letters is a spelling variant. Any other may be a minus sign, as in `HER2-`.
_JOINER = re.compile(r"(?<=[^\W\d])[-‐–](?=[^\W\d])|_")
_CONTRACTION = re.compile(r"(?<=\w)n['’]t\b")
_ARTICLE = re.compile(r"^(?:the|this) ")
_NEGATIONS = [
    (r"\b(is|are|was|were) (?!not? )", r"\1 not "),
    (r"\b(is|are|has|have|shows?|contains?) (?:an? |some )?(?!not? )", r"\1 no "),
    (r"\bhas (?!no )", "does not have "),
    (r"\bhave (?!no )", "do not have "),
    (r"\b(show|contain)s (?!no )", r"does not \1 "),
]


def split_sentences(text: str) -> list[str]:
    return list(map(str.rstrip, _SENTENCE.findall(text)))


def split_list(text: str, lead: str) -> list[str]:
    """Return the items of `<lead> a, not b, c.`"""
    lead_pattern = r"\s+".join(map(re.escape, lead.split()))
    items = _ITEM_END.split(re.sub(rf"(?i)\b{lead_pattern}\s", "", text.strip()))
    return [item for item in items if item]


def normalize_statement(statement: str) -> str:
    """Drop case, spacing, hyphens, contractions, a leading article and the full stop."""
    encodable = statement.encode(errors="replace").decode()  # JSON allows lone surrogates
    text = unicodedata.normalize("NFKC", encodable).casefold()
    text = _CONTRACTION.sub(" not", _JOINER.sub(" ", text))
    return _ARTICLE.sub("", " ".join(text.split())).rstrip(".!; ")


def generate_negations(normalized: str) -> set[str]:
    """Return the simple negations of a statement: `is not`, `has no`, `does not have`, `not`."""
    negations = {
        re.sub(pattern, replacement, normalized, count=1) for pattern, replacement in _NEGATIONS
    }
    return (negations | {f"not {normalized}"}) - {normalized}
