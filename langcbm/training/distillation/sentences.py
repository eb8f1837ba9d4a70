"""Generates training sentences, labelled with each term's stance and subjects."""

import re
from collections.abc import Sequence
from dataclasses import replace

from langcbm.bottleneck.distilled import stem_word
from langcbm.training.distillation.english import GRAMMAR_RULES, Stance
from langcbm.training.distillation.lexicon import (
    IMPLICIT_SUBJECT,
    SUBJECT_SEPARATOR,
    Lexicon,
    Paraphrase,
)
from langcbm.training.distillation.phrases import (
    Grammar,
    Mention,
    Phrase,
    PhraseSampler,
    find_terms,
)

AFFIRMED, DENIED, UNCERTAIN = Stance

_ADJECTIVE_PROBABILITIES = {
    "is": 0.1,
    "has": 0.2,
    "count": 0,
    "does": 0.25,
    "placed": 0.05,
    "times": 0.25,
}
"""By predicate form, the probability that the subject has an adjective."""
_CONJUNCTION_WEIGHTS = {
    ("and then", (AFFIRMED, AFFIRMED)): 60,
    ("both", (AFFIRMED, AFFIRMED)): 5,
    ("but not", (AFFIRMED, DENIED)): 15,
    ("not but", (DENIED, AFFIRMED)): 5,
    ("neither", (DENIED, DENIED)): 6,
    ("or", (UNCERTAIN, UNCERTAIN)): 12,
    ("and perhaps", (AFFIRMED, UNCERTAIN)): 3,
}
"""The sampling weight of each rule that joins two terms, keyed with the stances of the terms."""


class SentenceGenerator:
    def __init__(self, lexicon: Lexicon, vocabulary: Sequence[str], seed: int) -> None:
        """`vocabulary`, most frequent first, supplies words that are unrelated to the schema."""
        known_text = " ".join([*lexicon.term_classes, *lexicon.subject_classes, str(GRAMMAR_RULES)])
        self._known_stems = set(map(stem_word, set(re.findall("[a-z]+", known_text))))
        words = [word for word in vocabulary if stem_word(word) not in self._known_stems] or [
            "thing"
        ]
        grammar = Grammar(words, lexicon.term_classes, seed)
        self._lexicon, self._sampler = lexicon, PhraseSampler(lexicon, grammar)
        self._grammar, self._rng = grammar, grammar.rng
        self._expand, self._sample_bernoulli = grammar.expand_rule, grammar.sample_bernoulli

    def generate_sentence(self) -> Phrase:
        uniform = self._rng.random()
        if uniform < 0.06:
            return self._generate_irrelevant()
        if uniform < 0.15:
            return self._generate_hedged()
        if uniform < 0.17:
            return self._generate_refuted()
        if uniform < 0.25 and (items := self._generate_list()):
            return items
        phrase = self._generate_statement(is_plain=self._sample_bernoulli(0.25))
        if self._sample_bernoulli(0.13):
            phrase = self._expand("joined", X=phrase, Y=self._generate_statement(is_plain=True))
        if self._sample_bernoulli(0.05) and (other_name := self._sampler.sample_subject_name()):
            phrase = self._expand(
                "compared", X=phrase, S=[self._sampler.sample_subject(other_name)]
            )
        return self._expand("framed", X=phrase) if self._sample_bernoulli(0.18) else phrase

    def generate_negative_control(self, words: Sequence[str]) -> list[str]:
        """Return `words`, with each that is in neither schema nor grammar replaced at random."""
        return [
            self._grammar.sample_word()
            if word.isalpha() and stem_word(word) not in self._known_stems
            else word
            for word in words
        ]

    def _generate_statement(self, *, is_plain: bool) -> Phrase:
        paraphrase = self._sampler.sample_paraphrase(allow_split=True)
        stance_weights = (30, 60, 10) if paraphrase.negated else (63, 27, 10)
        return self._generate_clause(
            paraphrase, self._rng.choices(list(Stance), stance_weights)[0], is_plain=is_plain
        )

    def _generate_hedged(self) -> Phrase:
        stance = DENIED if self._sample_bernoulli(0.15) else AFFIRMED
        clause = self._generate_clause(
            self._sampler.sample_paraphrase(allow_split=True),
            stance,
            is_plain=self._sample_bernoulli(0.7),
        )
        for term in find_terms(clause):
            term.stance = UNCERTAIN
        return self._expand("doubted", X=clause)

    def _generate_refuted(self) -> Phrase:
        surface_stance, actual_stance = (
            (DENIED, AFFIRMED) if self._sample_bernoulli(0.25) else (AFFIRMED, DENIED)
        )
        clause = self._generate_clause(
            self._sampler.sample_paraphrase(allow_split=True), surface_stance, is_plain=True
        )
        terms = find_terms(clause)
        for term in terms:
            term.stance = actual_stance if len(terms) == 1 else UNCERTAIN
        return self._expand("refuted", X=clause)

    def _generate_irrelevant(self) -> Phrase:
        sampler, paraphrase = self._sampler, self._sampler.sample_paraphrase()
        subject = sampler.sample_subject(
            sampler.sample_subject_name(paraphrase) or self._grammar.sample_word()
        )
        term = sampler.sample_term(paraphrase, UNCERTAIN, [])
        return self._expand("irrelevant", S=[subject], T=term, A=sampler.sample_aspect(paraphrase))

    def _generate_list(self) -> Phrase:
        """Generate parallel items, where only word order links each term to its subject."""
        sampler, item_rule = self._sampler, self._grammar.sample_production("item")
        phrase: Phrase = []
        for _ in range(self._rng.choice((2, 2, 2, 3, 4))):
            paraphrase = sampler.sample_paraphrase()
            if (
                paraphrase.form == "is"
                and paraphrase.is_short
                and (name := sampler.sample_subject_name(paraphrase))
            ):
                subject = sampler.sample_subject(name)
                terms = self._generate_terms(paraphrase, name, AFFIRMED, [subject])[0]
                conjunction = (
                    self._expand("next to" if "T S" in item_rule else "next") if phrase else []
                )
                phrase += [*conjunction, *self._expand(item_rule, S=[subject], T=terms)]
        if not phrase or "T S" not in item_rule:
            return phrase
        owner_name = sampler.sample_owner(subject.text, "is")
        owner, owner_phrase = sampler.sample_noun_phrase(owner_name, adjective_probability=0.4)
        phrase = self._expand("list", X=phrase, O=owner_phrase)
        for part in phrase[phrase.index(owner) + 1 :] if owner in phrase else []:
            if isinstance(part, Mention) and part.stance is None:
                self._label_possession(part, owner, owner_name, phrase)
        return phrase

    def _generate_clause(self, paraphrase: Paraphrase, stance: Stance, *, is_plain: bool) -> Phrase:
        """If `is_plain`, the clause has one subject, with no adjective or appended conjunct."""
        sampler, name = self._sampler, self._sampler.sample_subject_name(paraphrase)
        if paraphrase.is_split:
            return self._generate_split_clause(paraphrase, name, stance, is_plain=is_plain)
        if self._sample_bernoulli(0.04) and (
            compound := sampler.sample_compound(paraphrase, stance)
        ):
            owner = sampler.sample_subject(sampler.sample_owner(name, "is"))
            return self._expand("compound", stance, T=compound, O=[owner])
        if name == IMPLICIT_SUBJECT:
            terms, adjective = self._generate_terms(paraphrase, name, stance, [])
            rule = "count" if paraphrase.form == "count" else f"{paraphrase.form} alone"
            slots = {
                "T": terms,
                "J": adjective,
                "A": sampler.sample_aspect(paraphrase),
                "S": [],
                "O": [],
            }
            return self._expand(rule, stance, **slots)
        subject, subject_phrase = sampler.sample_noun_phrase(
            name, 0 if is_plain else _ADJECTIVE_PROBABILITIES[paraphrase.form]
        )
        subjects = [subject]
        if not is_plain and paraphrase.form == "is" and self._sample_bernoulli(0.015):
            subjects.append(sampler.sample_subject(sampler.sample_subject_name() or name))
            term = sampler.sample_term(paraphrase, DENIED, subjects)
            return self._expand("neither subject", X=[subject], Y=[subjects[1]], T=term)
        while (
            not is_plain
            and paraphrase.form in ("is", "has")
            and len(subjects) < 3
            and self._sample_bernoulli(0.08)
        ):
            subjects.append(sampler.sample_subject(sampler.sample_subject_name() or name))
            subject_phrase = [
                subjects[-1],
                *self._expand("," if len(subjects) == 3 else "and (the|)"),
                *subject_phrase,
            ]
        terms, adjective = self._generate_terms(paraphrase, name, stance, subjects)
        owner_name = sampler.sample_owner(name, paraphrase.form)
        owner, owner_phrase = sampler.sample_noun_phrase(owner_name, 0 if is_plain else 0.35)
        slots = {
            "S": subject_phrase,
            "T": terms,
            "O": owner_phrase,
            "J": adjective,
            "A": sampler.sample_aspect(paraphrase),
        }
        phrase = self._expand(paraphrase.form, stance, **slots)
        if (
            stance != AFFIRMED
            and paraphrase.form != "has"
            and _term_precedes_subject(terms, subject, phrase)
        ):
            # "No coarse red granules" neither affirms nor denies their colour.
            for attribute in find_terms(subject_phrase):
                attribute.stance = UNCERTAIN
        if stance == AFFIRMED and owner in phrase and subject.text == name:
            self._label_possession(subject, owner, owner_name, phrase)
        if is_plain:
            return phrase
        is_simple = paraphrase.form in ("is", "count") and len(find_terms(phrase)) == 1
        if is_simple and self._sample_bernoulli(0.25 if paraphrase.is_number else 0.06):
            return self._append_correction(
                phrase, stance, sampler.sample_alternative(paraphrase, name), subjects
            )
        if stance != AFFIRMED or paraphrase.form not in ("is", "has"):
            return phrase
        if subject in phrase[:2] and self._sample_bernoulli(0.08):
            other = sampler.sample_subject(sampler.sample_subject_name() or name)
            if self._sample_bernoulli(0.3):
                return self._expand("unlike", X=phrase, S=[other])
            subjects.append(other)
            return self._expand("likewise", X=phrase, S=[other])
        head = (owner, owner_name) if owner in phrase[:4] else (subject, name)
        return self._append_conjuncts(phrase, *head)

    def _generate_split_clause(
        self, paraphrase: Paraphrase, name: str, stance: Stance, *, is_plain: bool
    ) -> Phrase:
        """Generate a clause with a two-part subject, such as "the lines cross twice"."""
        sampler, (first, second) = self._sampler, name.split(SUBJECT_SEPARATOR)
        subject_phrase: Phrase = []
        if first:
            subject, subject_phrase = sampler.sample_noun_phrase(
                first, 0 if is_plain else _ADJECTIVE_PROBABILITIES[paraphrase.form]
            )
            first = subject.text
        part = sampler.build_second_part(first, second)
        first_part = self._expand("<the> S" if first else "(it|they|it|)", S=subject_phrase)
        if paraphrase.form == "times" and self._sample_bernoulli(0.35):
            number = replace(paraphrase, form="count")
            occasions = self._expand("occasions", S=first_part, V=[part])
            owner = self._grammar.sample_word()
            terms = self._generate_terms(number, name, stance, [part])[0]
            return self._expand("count", stance, T=terms, S=occasions, O=[owner])
        terms = self._generate_terms(paraphrase, name, stance, [part])[0]
        phrase = self._expand(paraphrase.form, stance, S=first_part, T=terms, V=[part])
        if is_plain or len(find_terms(terms)) > 1 or self._sample_bernoulli(0.7):
            return phrase
        if paraphrase.form == "times":
            return self._append_correction(
                phrase, stance, sampler.sample_alternative(paraphrase, name), [part]
            )
        if stance != AFFIRMED:
            return phrase
        other = self._rng.choice(sampler.locative_paraphrases)
        part = sampler.build_second_part(
            first, sampler.sample_subject_name(other).split(SUBJECT_SEPARATOR)[1]
        )
        return [*phrase, *self._expand("next"), *sampler.sample_term(other, AFFIRMED, [part]), part]

    def _append_correction(
        self, phrase: Phrase, stance: Stance, paraphrase: Paraphrase, subjects: list[Mention]
    ) -> Phrase:
        """Append ", not two" after an affirmation, or ", only two" after a denial."""
        actual_stance = (DENIED, AFFIRMED, UNCERTAIN)[stance]
        if stance == DENIED and self._sample_bernoulli(0.3):
            return self._expand(
                "nor", X=phrase, Y=self._sampler.sample_term(paraphrase, DENIED, subjects)
            )
        return self._expand(
            "corrected",
            stance,
            X=phrase,
            Y=self._sampler.sample_term(paraphrase, actual_stance, subjects),
        )

    def _append_conjuncts(self, phrase: Phrase, head: Mention, name: str) -> Phrase:
        """Append "and a white belly", "but no vacuoles" or "and the tail black"."""
        sampler = self._sampler
        for _ in range(3):
            if not self._sample_bernoulli(0.25):
                break
            stance = self._rng.choices(list(Stance), (78, 17, 5))[0]
            conjunction = self._expand(("and", "and no", "and maybe")[stance])
            candidates = sampler.paraphrases_by_subject[
                name, "has" if self._sample_bernoulli(0.7) else "is"
            ]
            paraphrase = (
                self._rng.choice(candidates)
                if candidates and self._sample_bernoulli(0.45)
                else sampler.sample_paraphrase()
            )
            if paraphrase.form == "is" and name in paraphrase.subjects:
                terms = sampler.sample_term(paraphrase, stance, [head])
                phrase = [
                    *phrase,
                    *conjunction,
                    *self._expand("own tail", T=terms, A=sampler.sample_aspect(paraphrase)),
                ]
            elif paraphrase.form == "has":
                terms, adjective = self._generate_terms(
                    paraphrase, IMPLICIT_SUBJECT, stance, [head]
                )
                phrase = [*phrase, *conjunction, *self._expand("has tail", T=terms, J=adjective)]
            elif (
                paraphrase.form != "does"
                and paraphrase.is_short
                and (other := sampler.sample_subject_name(paraphrase))
            ):
                subject = sampler.sample_subject(other)
                is_gapped = self._sample_bernoulli(0.2)
                terms = self._generate_terms(
                    paraphrase, other, AFFIRMED if is_gapped else stance, [subject]
                )[0]
                if is_gapped:
                    return self._expand("gapped", X=phrase, S=[subject], T=terms)
                phrase = [*phrase, *conjunction, *self._expand("tail", S=[subject], T=terms)]
                if stance == AFFIRMED:
                    self._label_possession(subject, head, name, phrase)
            if stance != AFFIRMED:
                break
        return phrase

    def _label_possession(self, part: Mention, owner: Mention, name: str, phrase: Phrase) -> None:
        """Label `part` as a term of `owner`: "has coarse granules" entails "has granules"."""
        is_possessed = any(
            paraphrase.term == part.text
            for paraphrase in self._sampler.paraphrases_by_subject[name, "has"]
        )
        if is_possessed and len(phrase[phrase.index(owner) : phrase.index(part)]) > 2:
            part.term, part.stance = self._lexicon.term_classes[part.text], AFFIRMED
            part.linked_subjects = [owner]

    def _generate_terms(
        self, paraphrase: Paraphrase, name: str, stance: Stance, subjects: list[Mention]
    ) -> tuple[Phrase, Phrase]:
        """Return one or more terms, and optionally an adjective if the term is a noun."""
        sampler = self._sampler
        if self._sample_bernoulli(0.85 if paraphrase.form in ("is", "has") else 0.9):
            return self._generate_single_term(paraphrase, stance, subjects)
        other = sampler.sample_alternative(paraphrase, name)
        rule, stances = "and then", (stance, stance)
        if stance == DENIED:
            rule = "X (or|or|nor) Y"
        elif stance == AFFIRMED:
            # A count cannot have two values, so skip the rules that affirm both terms.
            pairs = (
                list(_CONJUNCTION_WEIGHTS)[2:]
                if paraphrase.is_number
                else list(_CONJUNCTION_WEIGHTS)
            )
            rule, stances = self._rng.choices(
                pairs, [_CONJUNCTION_WEIGHTS[pair] for pair in pairs]
            )[0]
            is_other_group = other.concept.group != paraphrase.concept.group
            is_short = paraphrase.form == "is" and paraphrase.is_short and other.is_short
            if rule == "and then" and is_other_group and is_short and self._sample_bernoulli(0.5):
                rule = "X Y"
            if (
                rule == "and then"
                and (possessions := sampler.paraphrases_by_subject[name, "has"])
                and self._sample_bernoulli(0.2)
            ):
                other, rule = self._rng.choice(possessions), "X (and has|with|and contains) Y"
        first, second = (
            sampler.sample_term(paraphrase, stances[0], subjects),
            sampler.sample_term(other, stances[1], subjects),
        )
        if rule == "and then" and self._sample_bernoulli(0.2):
            first += [
                ",",
                *sampler.sample_term(
                    sampler.sample_alternative(paraphrase, name), stance, subjects
                ),
            ]
        return self._expand(rule, X=first, Y=second), []

    def _generate_single_term(
        self, paraphrase: Paraphrase, stance: Stance, subjects: list[Mention]
    ) -> tuple[Phrase, Phrase]:
        sampler = self._sampler
        if paraphrase.is_number and self._sample_bernoulli(0.07):
            return self._expand(
                "inexact", T=sampler.sample_term(paraphrase, UNCERTAIN, subjects)
            ), []
        phrase = sampler.sample_term(paraphrase, stance, subjects)
        mention = find_terms(phrase)[0]
        takes_adjective = (
            paraphrase.form == "has" and mention.text not in self._lexicon.subject_classes
        )
        if takes_adjective and stance == AFFIRMED and self._sample_bernoulli(0.35):
            # In "black streaks on the wing", it is not the wing that is black.
            adjective = sampler.sample_paraphrase()
            if adjective.form == "is":
                return phrase, sampler.sample_term(adjective, AFFIRMED, [mention])
        return phrase, []


def _term_precedes_subject(terms: Phrase, subject: Mention, phrase: Phrase) -> bool:
    return find_terms(terms)[0] in phrase[: phrase.index(subject)]
