"""The lexicon: maps each pair of a subject and a term to the claim that it makes.

It is built by parsing the schema's sentences into paraphrases, and expanding those with the
thesaurus. The encoder then only has to find the pairs in a statement.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from langcbm.bottleneck.distilled import GazetteerEntry, GazetteerTag, split_words
from langcbm.concepts.claims import Claim
from langcbm.concepts.schema import Concept, Schema
from langcbm.concepts.statements import normalize_statement
from langcbm.training.distillation.english import (
    ASPECTS,
    FUNCTION_WORDS,
    IMPLICIT_SUBJECT_WORDS,
    WORD_FAMILIES,
    ZERO_WORDS,
    generate_synonyms,
)

OTHER_CLASS = 0
"""The class of every word that is not a subject or term of the schema."""

_Assertion = tuple[str, str, bool]
"""A subject, a term, and whether the term is affirmed of it."""


PredicateForm = Literal["is", "has", "does", "count", "placed", "times"]
"""A sentence's construction. Each is also the name of a rule in `grammar.toml`."""

SUBJECT_SEPARATOR = " … "
"""Joins a subject's two parts in the forms `placed` ("tail … above") and `times` ("X … cross")."""

IMPLICIT_SUBJECT = ""
"""The subject of "It is round" and of "There is an ulcer"."""

_SLOT = "{value}"
_COUNT = re.compile(r"(?:number|count) of (?:the )?(.+)")
_TIMES = re.compile(r"(.+?) (?:at |in )?\{value\} (?:times|points|places)")
_VERB = re.compile(
    r"(?P<subject>.*?) ?\b(?:(?P<be>is|are|looks?|appears?|includes?)"
    r"|(?P<lacks>lacks?|do(?:es)? not (?:have|show|contain))"
    r"|has|have|shows?|contains?) (?P<no>not? )?(?P<term>.+)"
)
_TERM_PADDING = re.compile(rf"^(?:mainly|mostly|predominantly) | in (?:{'|'.join(ASPECTS)})$")


@dataclass(frozen=True, slots=True)
class Paraphrase:
    """One way to state a concept: any of `subjects`, a verb of this `form`, then `term`."""

    concept: Concept
    form: PredicateForm
    subjects: tuple[str, ...]
    term: str
    negated: bool = False

    @property
    def is_split(self) -> bool:
        return self.form in ("placed", "times")

    @property
    def is_number(self) -> bool:
        return self.form in ("count", "times")

    @property
    def is_short(self) -> bool:
        """Whether the term can stand before a noun."""
        return self.term.count(" ") < 2 and not self.term.startswith(("a ", "an "))


@dataclass(frozen=True, slots=True)
class LexiconEntry:
    """A paraphrase from the schema, and those that the thesaurus derives from it."""

    original: Paraphrase
    derived: tuple[Paraphrase, ...]


class Lexicon:
    """Groups subjects, and terms, into classes whose members are always interchangeable."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        entries = [_build_entry(paraphrase) for paraphrase in _parse_paraphrases(schema)]
        self.claims_by_assertion = _resolve_assertions(schema, entries)
        self.entries: dict[Concept, list[LexiconEntry]] = {}
        for entry in entries:
            usable = [
                w for w in map(self._drop_ambiguous_subjects, (entry.original, *entry.derived)) if w
            ]
            if usable:
                filtered = LexiconEntry(usable[0], tuple(usable[1:]))
                self.entries.setdefault(entry.original.concept, []).append(filtered)
        items = self.claims_by_assertion.items()
        self.subject_classes = _assign_classes(
            (s, (t, is_affirmed, claim)) for (s, t, is_affirmed), claim in items
        )
        self.term_classes = _assign_classes(
            (t, (s, is_affirmed, claim)) for (s, t, is_affirmed), claim in items
        )
        uses = {
            (word, index) for term, index in self.term_classes.items() for word in split_words(term)
        }
        self._class_count_by_word = Counter(word for word, _ in uses)

    def find_key_words(self, phrase: str) -> frozenset[str]:
        """Return the words that identify a term's class: those used by the fewest classes."""
        words = extract_content_words(phrase)
        min_count = min((self._class_count_by_word[word] for word in words), default=0)
        return frozenset(word for word in words if self._class_count_by_word[word] == min_count)

    def build_gazetteer_entries(self) -> list[GazetteerEntry]:
        """Return every phrase with its tags. A two-part subject is tagged on its second part."""
        subjects = {
            name.split(SUBJECT_SEPARATOR)[-1]: index
            for name, index in reversed([*self.subject_classes.items()])
        }
        entries: list[GazetteerEntry] = []
        for phrase in dict.fromkeys(
            [*self.term_classes, *subjects, *map(normalize_statement, self.schema.unrelated)]
        ):
            tag = GazetteerTag(
                subjects.get(phrase, OTHER_CLASS) + 1,
                self.term_classes.get(phrase, OTHER_CLASS) + 1,
            )
            keys = (
                self.find_key_words(phrase)
                if phrase in self.term_classes
                else extract_content_words(phrase)
            )
            other_tag = GazetteerTag(OTHER_CLASS + 1, OTHER_CLASS + 1)
            entries.append((phrase, [tag if w in keys else other_tag for w in split_words(phrase)]))
        return entries

    def _drop_ambiguous_subjects(self, paraphrase: Paraphrase) -> Paraphrase | None:
        subjects = tuple(
            subject
            for subject in paraphrase.subjects
            if self.claims_by_assertion.get((subject, paraphrase.term, not paraphrase.negated))
            == (paraphrase.concept, True)
        )
        return replace(paraphrase, subjects=subjects) if subjects else None


def extract_content_words(phrase: str) -> frozenset[str]:
    words = frozenset(split_words(phrase))
    return words - FUNCTION_WORDS or words


def negate_concept(schema: Schema, concept: Concept) -> Claim:
    """Return the denial of `concept`; in a yes-no group, the affirmation of the other value."""
    if schema.groups[concept.group].kind != "yes-no":
        return concept, False
    yes, no = schema.concepts_by_group[concept.group]
    return (no if concept == yes else yes), True


def _singularize_noun(noun: str) -> str:
    return re.sub(r"(?<=[a-z]{2}[^sui])s$", "", re.sub(r"(?<=[a-z]{2})ies$", "y", noun))


def _build_entry(paraphrase: Paraphrase) -> LexiconEntry:
    singulars = (
        SUBJECT_SEPARATOR.join(map(_singularize_noun, subject.split(SUBJECT_SEPARATOR)))
        for subject in paraphrase.subjects
    )
    subjects = tuple(dict.fromkeys([*paraphrase.subjects, *singulars]))
    terms = generate_synonyms(paraphrase.term)
    if paraphrase.form == "has":
        terms += [_singularize_noun(term) for term in (paraphrase.term, *terms)]
    original = replace(paraphrase, subjects=subjects)
    others = (term for term in dict.fromkeys(terms) if term != paraphrase.term)
    derived = [replace(original, term=term) for term in others]
    opposites = [  # "unspotted"
        replace(w, term=f"un{w.term}", negated=not w.negated)
        for w in (original, *derived)
        if w.form == "is" and re.fullmatch(r"(?!un)[a-z]{3,}ed", w.term)
    ]
    return LexiconEntry(original, (*derived, *opposites))


def _resolve_assertions(schema: Schema, entries: list[LexiconEntry]) -> dict[_Assertion, Claim]:
    """Prefer the schema's terms to the thesaurus's, and drop assertions that stay ambiguous."""
    ranked: defaultdict[_Assertion, list[tuple[int, Claim]]] = defaultdict(list)
    for entry in entries:
        concept = entry.original.concept
        denial = negate_concept(schema, concept)
        for paraphrase in (entry.original, *entry.derived):
            rank = 0 if paraphrase is entry.original else 2
            for subject in paraphrase.subjects:
                ranked[subject, paraphrase.term, not paraphrase.negated].append(
                    (rank, (concept, True))
                )
                ranked[subject, paraphrase.term, paraphrase.negated].append((rank + 1, denial))
    claims_by_assertion = {}
    for assertion, options in ranked.items():
        best = min(rank for rank, _ in options)
        claims = {claim for rank, claim in options if rank == best}
        if len(claims) == 1:
            claims_by_assertion[assertion] = claims.pop()
    return claims_by_assertion


def _assign_classes(uses: Iterator[tuple[str, Hashable]]) -> Mapping[str, int]:
    by_phrase: defaultdict[str, set[Hashable]] = defaultdict(set)
    for phrase, use in uses:
        by_phrase[phrase].add(use)
    class_ids: dict[frozenset[Hashable], int] = {}
    return {
        phrase: class_ids.setdefault(frozenset(phrase_uses), OTHER_CLASS + 1 + len(class_ids))
        for phrase, phrase_uses in by_phrase.items()
    }


def _parse_paraphrases(schema: Schema) -> list[Paraphrase]:
    """Return the paraphrases of every concept, each starting with the concept's sentence."""
    parser = _SchemaParser(schema)
    paraphrases = (
        paraphrase for concept in schema.concepts for paraphrase in parser.parse_concept(concept)
    )
    return list(dict.fromkeys(paraphrases))


@dataclass(frozen=True, slots=True)
class _Clause:
    form: PredicateForm
    subject: str
    term: str
    negated: bool = False


class _SchemaParser:
    """Parses a schema's sentences into a subject, a predicate form and a term."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._declared_subjects = {
            name: [_normalize_subject(normalize_statement(subject)) for subject in group.subjects]
            for name, group in schema.groups.items()
        }
        templates = {
            n: self._parse_sentence(n, g.template) for n, g in schema.groups.items() if g.template
        }
        self._template_term_counts = Counter(clause.term for clause in templates.values())
        self._subjects_by_group = {name: self._find_group_subjects(name) for name in schema.groups}

    def parse_concept(self, concept: Concept) -> list[Paraphrase]:
        paraphrases = [
            Paraphrase(concept, p.form, self._expand_subjects(concept.group, p), p.term, p.negated)
            for p in self._iter_clauses(concept)
        ]
        # "Two lobes" has the same meaning with any of the owners, or with none.
        owners = [subject for w in paraphrases if w.form == "has" for subject in w.subjects]
        all_owners = _deduplicate([*owners, IMPLICIT_SUBJECT])
        return [replace(w, subjects=all_owners) if w.form == "has" else w for w in paraphrases]

    def _iter_clauses(self, concept: Concept) -> Iterator[_Clause]:
        group = self._schema.groups[concept.group]
        value = None if concept.value is None else group.values[concept.value]
        if value is None or value.sentence or not group.template:
            yield self._parse_sentence(concept.group, concept.sentence)
        if value is None or concept.value is None:
            return
        words = [] if value.sentence else [value.word or concept.value]
        for synonym in value.synonyms:
            if synonym.endswith(".") or not group.template:
                yield self._parse_sentence(concept.group, synonym)
            else:
                words.append(synonym)
        for template in self._iter_templates(concept.group):
            for word in map(normalize_statement, words):
                yield replace(template, term=template.term.replace(_SLOT, word))
                if template.form == "count" and word in ZERO_WORDS:
                    for noun in self._expand_subjects(concept.group, template):
                        yield _Clause("has", IMPLICIT_SUBJECT, noun, negated=True)

    def _iter_templates(self, name: str) -> Iterator[_Clause]:
        group = self._schema.groups[name]
        words = [normalize_statement(value.word or key) for key, value in group.values.items()]
        is_count = sum(word in WORD_FAMILIES["number"] for word in words) > len(words) / 2
        for template in filter(None, (group.template, *group.phrasings)):
            clause = self._parse_sentence(name, template)
            # "It has a red spot" means "the spot is red", unless other groups have spots too.
            noun = re.fullmatch(rf"(?:an? )?{_SLOT} (.+)", clause.term)
            if noun and clause.form == "has" and self._template_term_counts[clause.term] <= 1:
                yield _Clause("count" if is_count else "is", noun[1], _SLOT, clause.negated)
            else:
                yield clause if template == group.template else _split_subject(clause)

    def _find_group_subjects(self, name: str) -> tuple[str, ...]:
        """Return the subject of the group's first sentence, its `subjects`, and their variants."""
        clauses = [
            self._parse_sentence(name, c.sentence) for c in self._schema.concepts_by_group[name]
        ]
        first = next(self._iter_templates(name), clauses[0]).subject
        # The sentences of `granule_colour` may call it "the granule colour".
        name_words = set(normalize_statement(name).split())
        others = [clause.subject for clause in clauses if name_words <= set(clause.subject.split())]
        names = [first, *self._declared_subjects[name], *others]
        for subject in names.copy():
            aspect, _, entity = subject.partition(" of ")
            if entity.startswith("the ") and aspect.endswith(("side", "surface")):
                names.append(f"{entity.removeprefix('the ')} 's {aspect}")
            if entity and aspect in ASPECTS:
                names.append(entity.removeprefix("the "))
            entity, _, aspect = subject.rpartition(" ")
            if aspect in ASPECTS and subject == first:
                names.append(entity)
        if self._schema.list_lead is not None:
            names.append(IMPLICIT_SUBJECT)
        return _deduplicate(names)

    def _expand_subjects(self, group: str, clause: _Clause) -> tuple[str, ...]:
        """Return the subject of `clause` and its synonyms, from another group if need be."""
        if SUBJECT_SEPARATOR in clause.subject:
            first, second = clause.subject.split(SUBJECT_SEPARATOR)
            firsts = self._expand_subjects(group, replace(clause, subject=first))
            return tuple(
                f"{first_part}{SUBJECT_SEPARATOR}{second_part}"
                for second_part in (second, *generate_synonyms(second))
                for first_part in firsts
            )
        subjects = self._subjects_by_group[group]
        if clause.subject not in subjects:
            subjects = (clause.subject, *generate_synonyms(clause.subject))
        declaring_groups = (
            names
            for name, names in self._subjects_by_group.items()
            if self._declared_subjects[name]
        )
        inherited = (
            names for names in declaring_groups if clause.subject and names[0] == clause.subject
        )
        return subjects if len(subjects) > 1 else next(inherited, subjects)

    def _parse_sentence(self, group: str, sentence: str) -> _Clause:
        lead = self._schema.list_lead
        is_list_item = lead is not None and not sentence.endswith(".")
        text = normalize_statement(f"{lead} {sentence}" if is_list_item else sentence)
        match = _VERB.fullmatch(text)
        if match is None or _SLOT in match["subject"]:
            return self._parse_action(group, text)
        subject, negated = match["subject"], bool(match["no"] or match["lacks"])
        term = _TERM_PADDING.sub("", match["term"])
        if not match["be"] or subject == "there":
            return _Clause("has", _normalize_subject(subject), term, negated)
        if count := _COUNT.fullmatch(subject):
            return _Clause("count", count[1], term, negated)
        return _Clause("is", _normalize_subject(subject), term, negated)

    def _parse_action(self, group: str, text: str) -> _Clause:
        """Parse a sentence with any other verb. The subject defaults to the first word."""
        affirmative, negation_count = re.subn(
            r"^no | (?:do not|does not|never)(?= )", "", text, count=1
        )
        candidates = [
            name for name in self._declared_subjects[group] if affirmative.startswith(f"{name} ")
        ]
        subject = max(candidates, key=len, default=affirmative.split(" ")[0])
        if subject == affirmative or _SLOT in subject:
            return _Clause("does", IMPLICIT_SUBJECT, affirmative, bool(negation_count))
        return _Clause(
            "does",
            _normalize_subject(subject),
            affirmative[len(subject) + 1 :],
            bool(negation_count),
        )


def _split_subject(clause: _Clause) -> _Clause:
    """Move a location or a counted verb from the term into the subject's second part."""
    if clause.form == "is" and clause.term.startswith(f"{_SLOT} "):
        location = clause.term.removeprefix(f"{_SLOT} ")
        return _Clause(
            "placed", f"{clause.subject}{SUBJECT_SEPARATOR}{location}", _SLOT, clause.negated
        )
    if clause.form == "does" and (verb := _TIMES.fullmatch(clause.term)):
        return _Clause(
            "times", f"{clause.subject}{SUBJECT_SEPARATOR}{verb[1]}", _SLOT, clause.negated
        )
    return clause


def _normalize_subject(phrase: str) -> str:
    return IMPLICIT_SUBJECT if phrase in IMPLICIT_SUBJECT_WORDS else re.sub(r"^an? ", "", phrase)


def _deduplicate(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
