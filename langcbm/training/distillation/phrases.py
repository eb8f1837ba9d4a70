"""Samples phrases for training: grammar expansions, subjects, terms, hard negatives."""

import random
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from langcbm.concepts.statements import normalize_statement
from langcbm.training.distillation.english import (
    ASPECTS,
    DEFAULT_ASPECTS,
    FREQUENCY_ADVERBS,
    GRAMMAR_RULES,
    WORD_FAMILIES,
    Stance,
    find_word_family,
)
from langcbm.training.distillation.lexicon import (
    IMPLICIT_SUBJECT,
    OTHER_CLASS,
    SUBJECT_SEPARATOR,
    Lexicon,
    LexiconEntry,
    Paraphrase,
    PredicateForm,
    extract_content_words,
)

_CHOICE = re.compile(r"\(([^()]*)\)")
_PADDING_RULES = ("<some>", "<distinct>", "<guise>", "<neutral>", "<full of>")
_ADJECTIVES = [word for name, words in WORD_FAMILIES.items() if name != "other" for word in words]


@dataclass(eq=False, slots=True)
class Mention:
    """A phrase that is a subject, a term (if it has a stance), or both."""

    text: str
    key_words: frozenset[str]
    """The words of `text` that receive the subject, term and stance labels."""
    subject: int = OTHER_CLASS
    term: int = OTHER_CLASS
    stance: Stance | None = None
    linked_subjects: list["Mention"] = field(default_factory=list)
    """A term's subjects. If the sentence contains none of them, the subject is implicit."""


Phrase = list[str | Mention]


class Grammar:
    """Expands the rules of `grammar.toml` at random."""

    def __init__(self, words: Sequence[str], terms: Container[str], seed: int) -> None:
        """`words` fill the slot W, earlier ones more often. `terms` are never used as padding."""
        self.rng = random.Random(seed)
        self._words, self._terms = words, terms

    def expand_rule(self, rule: str, stance: Stance = Stance.AFFIRMED, **slots: Phrase) -> Phrase:
        """Expand `rule`, which is a rule's name or a literal production."""
        words = self._expand(GRAMMAR_RULES[stance].get(rule, rule), stance)
        return [piece for word in words for piece in slots.get(word, [word])]

    def expand_to_text(self, rule: str, **slots: Phrase) -> str:
        return " ".join(map(str, self.expand_rule(rule, Stance.AFFIRMED, **slots)))

    def sample_production(self, name: str) -> str:
        return self.rng.choice(_split_productions(GRAMMAR_RULES[Stance.AFFIRMED][name]))

    def sample_word(self) -> str:
        return self.sample_by_rank(self._words)

    def sample_by_rank(self, options: Sequence[str]) -> str:
        return options[int(self.rng.random() ** 2 * len(options))]

    def sample_bernoulli(self, probability: float) -> bool:
        return self.rng.random() < probability

    def _expand(self, rule: str, stance: Stance) -> Iterator[str]:
        text, choice_count = self.rng.choice(_split_productions(rule)), 1
        while choice_count:
            text, choice_count = _CHOICE.subn(lambda m: self.rng.choice(m[1].split("|")), text)
        for word in re.findall(r"<[^>]+>|\S+", text):
            if word.startswith("<"):
                words = self._expand(GRAMMAR_RULES[stance][word[1:-1]], stance)
                # The "fine" of "fine granules" may be a term.
                yield from (w for w in words if word not in _PADDING_RULES or w not in self._terms)
            else:
                yield self.sample_word() if word == "W" else word


def find_terms(phrase: Phrase) -> list[Mention]:
    return [piece for piece in phrase if isinstance(piece, Mention) and piece.stance is not None]


@cache
def _split_productions(rule: str) -> list[str]:
    return re.split(r"(?<=\s)\|(?=\s)", rule)


class PhraseSampler:
    """Samples subjects and terms. Any pair is valid, since the lexicon gives it its meaning."""

    def __init__(self, lexicon: Lexicon, grammar: Grammar) -> None:
        self._lexicon, self._grammar, self._rng = lexicon, grammar, grammar.rng
        # Sampling weights: each predicate form adds grammar to learn, and "none" has little.
        self._concepts = [
            concept
            for concept, concept_entries in lexicon.entries.items()
            for _ in range(
                1 if concept.value is None else 2 + 4 * len(_list_forms(concept_entries))
            )
        ]
        entries = [
            entry for concept_entries in lexicon.entries.values() for entry in concept_entries
        ]
        originals = [entry.original for entry in entries]
        self._derived = {(e.original.concept, e.original.term): e.derived for e in entries}
        self.paraphrases_by_subject: defaultdict[tuple[str, PredicateForm], list[Paraphrase]] = (
            defaultdict(list)
        )
        self._owners: defaultdict[str, list[str]] = defaultdict(list)
        for paraphrase in originals:
            for subject in paraphrase.subjects:
                self.paraphrases_by_subject[subject, paraphrase.form].append(paraphrase)
                if subject and paraphrase.form == "has":
                    self._owners[paraphrase.term].append(subject)
        self._action_subjects = [
            subject for subject, form in self.paraphrases_by_subject if subject and form == "does"
        ]
        self._count_paraphrases = [
            paraphrase for paraphrase in originals if paraphrase.form == "count"
        ]
        self.locative_paraphrases = [
            paraphrase for paraphrase in originals if paraphrase.form == "placed"
        ]

    def sample_paraphrase(self, *, allow_split: bool = False) -> Paraphrase:
        """The result can have two-part subjects only if `allow_split` is set."""
        entries = self._lexicon.entries[self._rng.choice(self._concepts)]
        candidates = [entry for entry in entries if allow_split or not entry.original.is_split]
        if self._grammar.sample_bernoulli(0.15):
            return candidates[0].original
        if self._grammar.sample_bernoulli(0.5):
            form = self._rng.choice(_list_forms(candidates))
            candidates = [entry for entry in candidates if entry.original.form == form]
        return self._rng.choice(candidates).original

    def sample_alternative(self, paraphrase: Paraphrase, name: str) -> Paraphrase:
        """Sample a paraphrase of the same form for the subject `name`."""
        return self._rng.choice(self.paraphrases_by_subject[name, paraphrase.form] or [paraphrase])

    def sample_subject_name(self, paraphrase: Paraphrase | None = None) -> str:
        paraphrase = paraphrase or self.sample_paraphrase()
        if (
            paraphrase.form == "has"
            and IMPLICIT_SUBJECT in paraphrase.subjects
            and self._grammar.sample_bernoulli(0.25)
        ):
            return IMPLICIT_SUBJECT
        use_first = self._grammar.sample_bernoulli(0.4)
        return paraphrase.subjects[0] if use_first else self._rng.choice(paraphrase.subjects)

    def sample_aspect(self, paraphrase: Paraphrase) -> Phrase:
        last_word = re.split(r"[\W_]", paraphrase.concept.group.casefold())[-1]
        return [self._grammar.sample_by_rank(ASPECTS.get(last_word, DEFAULT_ASPECTS))]

    def sample_owner(self, name: str, form: PredicateForm) -> str:
        owners = self._action_subjects if form == "count" else self._owners[name]
        if owners and self._grammar.sample_bernoulli(0.7):
            return self._grammar.sample_by_rank(owners)
        other, subject_classes = self.sample_subject_name(), self._lexicon.subject_classes
        return (
            self._grammar.sample_word()
            if not other or subject_classes.get(other) == subject_classes.get(name)
            else other
        )

    def sample_term(
        self, paraphrase: Paraphrase, stance: Stance, subjects: list[Mention]
    ) -> Phrase:
        grammar, lexicon = self._grammar, self._lexicon
        text = self._sample_term_text(paraphrase, stance)
        if grammar.sample_bernoulli(0.13):
            text = self._sample_hard_negative(text)
        term = lexicon.term_classes.get(text, OTHER_CLASS)
        keys = lexicon.find_key_words(text) if term else extract_content_words(text)
        rule = self._select_modifier_rule(paraphrase, text)
        words = text.split()
        if len(words) > (
            1 if paraphrase.form in ("has", "does") else 2
        ) and grammar.sample_bernoulli(0.35):
            words.insert(self._rng.randrange(1, len(words)), grammar.expand_to_text("interruption"))
            text = " ".join(words)
        mention = Mention(
            text, keys, lexicon.subject_classes.get(text, OTHER_CLASS), term, stance, subjects
        )
        phrase = grammar.expand_rule(rule, T=[mention])
        preceding = [str(word) for word in phrase[: phrase.index(mention)]]
        # "Very small" or "light blue" may be a value of its own.
        forms_other_term = any(
            " ".join([*preceding[i:], text]) in lexicon.term_classes for i in range(len(preceding))
        )
        return [mention] if forms_other_term else phrase

    def sample_subject(self, name: str) -> Mention:
        """Return a mention of `name`, or occasionally of a distractor or another subject."""
        if self._grammar.sample_bernoulli(0.11):
            name = self._sample_distractor(name)
        elif self._grammar.sample_bernoulli(0.05):
            name = self.sample_subject_name() or name
        return Mention(
            name, extract_content_words(name), self._lexicon.subject_classes.get(name, OTHER_CLASS)
        )

    def build_second_part(self, first: str, second: str) -> Mention:
        """Return the "above" of "the tail is grey above", labelled as the whole subject."""
        subject_class = self._lexicon.subject_classes.get(
            f"{first}{SUBJECT_SEPARATOR}{second}", OTHER_CLASS
        )
        return Mention(second, extract_content_words(second), subject_class)

    def sample_noun_phrase(self, name: str, adjective_probability: float) -> tuple[Mention, Phrase]:
        """Return the subject and its phrase. A term precedes it with `adjective_probability`."""
        subject = self.sample_subject(name)
        if self._grammar.sample_bernoulli(adjective_probability):
            return subject, [*self._sample_attribute(name, subject), subject]
        return subject, self._grammar.expand_rule(
            "noun" if self._grammar.sample_bernoulli(0.1) else "S", S=[subject]
        )

    def _sample_attribute(self, name: str, subject: Mention) -> Phrase:
        candidates = self.paraphrases_by_subject[name, "is"] or (
            self._count_paraphrases if name in self._action_subjects else []
        )
        paraphrase = (
            self._rng.choice(candidates)
            if candidates and self._grammar.sample_bernoulli(0.8)
            else self.sample_paraphrase()
        )
        if paraphrase.form not in ("is", "count") or not paraphrase.is_short:
            return []
        if paraphrase.form == "count" or self._grammar.sample_bernoulli(0.75):
            return self.sample_term(paraphrase, Stance.AFFIRMED, [subject])
        return self.sample_compound(self.sample_paraphrase(), Stance.AFFIRMED)

    def sample_compound(self, paraphrase: Paraphrase, stance: Stance) -> Phrase:
        """Return a compound such as "white bellied", or [] if `paraphrase` cannot form one."""
        name = self.sample_subject_name(paraphrase)
        if paraphrase.form != "is" or not paraphrase.is_short or not name.isalpha():
            return []
        text = re.sub(r"(?<=\b[a-z][aeiou])([gp])$", r"\1\1", name.removesuffix("s"))
        text = re.sub(r"y$", "i", text).removesuffix("e") + "ed"
        part = Mention(text, extract_content_words(text), self._lexicon.subject_classes[name])
        return [*self.sample_term(paraphrase, stance, [part]), part]

    def _sample_term_text(self, paraphrase: Paraphrase, stance: Stance) -> str:
        derived = self._derived[paraphrase.concept, paraphrase.term]
        if paraphrase.form == "times" and self._grammar.sample_bernoulli(0.3):
            return FREQUENCY_ADVERBS.get(paraphrase.term, paraphrase.term)
        if not self._grammar.sample_bernoulli(
            min(0.4 if paraphrase.is_number else 0.55, len(derived) / 6)
        ):
            return paraphrase.term
        text = min((other.term for other in self._rng.choices(derived, k=2)), key=len)
        # "Not a single crossing" means a count of zero, which is not the same as "not one".
        return paraphrase.term if stance == Stance.DENIED and text.endswith("single") else text

    def _select_modifier_rule(self, paraphrase: Paraphrase, text: str) -> str:
        if paraphrase.form == "times" and text not in FREQUENCY_ADVERBS.values():
            return "how often"
        if paraphrase.is_number:
            return "<just> T"
        if paraphrase.form == "is" and self._grammar.sample_bernoulli(0.22):
            return "shaded" if text in WORD_FAMILIES["colour"] else "graded"
        return "T"

    def _sample_hard_negative(self, term: str) -> str:
        """Usually return a word of the same family. If it is a schema term, it keeps its class."""
        family, words, terms = (
            find_word_family(term) or _ADJECTIVES,
            term.split(),
            self._lexicon.term_classes,
        )
        uniform = self._rng.random()
        if uniform < 0.25:
            return self._grammar.expand_to_text("W (|||shaped|like)")
        if uniform < 0.4 and term in WORD_FAMILIES["colour"]:
            pair = [self._rng.choice(family).split()[-1], words[-1]]
            first, second = self._rng.sample(pair, 2)
            return term if terms.get(first) == terms.get(second) else f"{first} {second}"
        if uniform < 0.7 and len(words) > 1 and term not in family:
            key = self._rng.choice(sorted(extract_content_words(term)))
            other = self._rng.choice(find_word_family(key) or [self._grammar.sample_word()])
            return " ".join(other if word == key else word for word in words)
        options = self._rng.choices(family if uniform < 0.85 else _ADJECTIVES, k=3)
        return next((word for word in options if word not in terms), options[0])

    def _sample_distractor(self, name: str) -> str:
        """Return another object in the image, whose name may resemble `name`."""
        unrelated = self._lexicon.schema.unrelated
        if unrelated and self._grammar.sample_bernoulli(0.3):
            return normalize_statement(self._rng.choice(unrelated))
        return self._grammar.expand_to_text("not the subject", S=[name])


def _list_forms(entries: list[LexiconEntry]) -> list[PredicateForm]:
    return sorted({entry.original.form for entry in entries})
