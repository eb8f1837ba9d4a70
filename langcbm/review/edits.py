"""Converting a reviewer's input, field values or typed text, to entries of the correction log.

Concurrency control is optimistic: an edit is rejected if it would overwrite an entry that the
reviewer has not seen.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from langcbm.bottleneck.decision import Bottleneck
from langcbm.concepts.schema import Annotation
from langcbm.errors import LangCBMError, format_list
from langcbm.review.cases import ReviewCase, ReviewSession, StaleStateError, open_scored_file
from langcbm.review.corrections import (
    ASSESSMENT_FIELDS,
    CONCEPT_FIELD_PREFIX,
    DIAGNOSIS_FIELD,
    OOD_OVERRIDE_FIELD,
    PATIENT_FIELD,
    UNASSESSABLE_FIELD,
    CorrectionAction,
    CorrectionEntry,
    FieldChange,
    FieldValue,
    get_active_entries,
)
from langcbm.scoring.results import format_concept_value


class ConfirmationRequiredError(LangCBMError):
    """The change would replace another reviewer's value, and `replace` was not set."""


@dataclass(frozen=True)
class CaseEditor:
    """One reviewer's request to change one case.

    Attributes:
        seen_entry_ids: The entries that the page had displayed when the reviewer acted.
        entry_id: The id of the new entry, and an idempotency key: a repeat writes nothing.
        replace: Whether the reviewer has agreed to replace values that others recorded.
    """

    session: ReviewSession
    row: int
    reviewer: str
    seen_entry_ids: Collection[str]
    entry_id: str
    replace: bool = False

    def apply_changes(
        self,
        values: Mapping[str, FieldValue],
        action: CorrectionAction = "set",
        *,
        is_suggestion: bool = False,
    ) -> ReviewCase:
        """Append an entry that sets `values`. Unseen entries about other fields do not conflict.

        Args:
            values: The new value of each field. None withdraws the reviewer value.
            action: The action to record in the entry.
            is_suggestion: Whether the diagnosis in `values` is the suggestion that was displayed.

        Raises:
            StaleStateError: if one of the fields, the suggestion or the image has changed.
            ConfirmationRequiredError: if another reviewer's value would be lost.
            UnreadableImageError: if the case would be finished without its image.
        """
        self.get_editable_case()
        if any(values.get(field) for field in ASSESSMENT_FIELDS):
            with open_scored_file(self.session.table, self.row):
                pass  # verifies the file; outside the lock, since it may be slow
        with self.session.corrections.acquire_lock():
            case = self.get_editable_case()
            if self._is_applied(case):
                return case
            values = _enforce_exclusive_assessment(
                case, {f: self._parse_field_value(case, f, value) for f, value in values.items()}
            )
            self._check_fields_seen(case, values)
            if is_suggestion:
                self._check_suggestion_seen(case, values.get(DIAGNOSIS_FIELD))
            if not self.replace:
                self._check_nothing_replaced(case, values)
            changes = [
                FieldChange(field=field, old=case.get_displayed_value(field), new=value)
                for field, value in values.items()
                if self._needs_entry(case, field, value)
            ]
            return self._append_entry(self._build_entry(case, action, changes)) if changes else case

    def undo_entry(self, target_id: str) -> ReviewCase:
        """Undo this reviewer's entry `target_id`, unless it is undone already."""
        with self.session.corrections.acquire_lock():
            case = self.get_editable_case()
            target = next((entry for entry in case.history if entry.id == target_id), None)
            if target is None or target.who != self.reviewer or target.action == "undo":
                raise LangCBMError(f"This case has no change {target_id} of yours to undo.")
            if target not in get_active_entries(case.history):
                return case
            self._check_fields_seen(case, [change.field for change in target.changes])
            reverted_case = self.session.get_case(
                self.row, tuple(e for e in case.history if e is not target)
            )
            changes = [
                FieldChange(
                    field=change.field,
                    old=case.get_displayed_value(change.field),
                    new=reverted_case.get_displayed_value(change.field),
                )
                for change in target.changes
            ]
            return self._append_entry(self._build_entry(case, "undo", changes, undoes=target.id))

    def get_editable_case(self) -> ReviewCase:
        case = self.session.get_case(self.row)
        if case.original.status == "failed":
            raise LangCBMError("This file could not be read, so there is nothing to correct.")
        return case

    def _parse_field_value(self, case: ReviewCase, field: str, value: FieldValue) -> FieldValue:
        if field.startswith(CONCEPT_FIELD_PREFIX) and not isinstance(value, bool):
            group = field.removeprefix(CONCEPT_FIELD_PREFIX)
            return None if value is None else self.session.schema.parse_value(group, value)
        if field in (DIAGNOSIS_FIELD, PATIENT_FIELD) and isinstance(value, str | None):
            text = " ".join((value or "").split())
            return (
                self.session.normalize_label(text) if field == DIAGNOSIS_FIELD else text
            ) or None
        if field == OOD_OVERRIDE_FIELD and value and not case.original.foreign:
            raise LangCBMError("Nothing is withheld in this case, so it needs no vouching for.")
        if field in (OOD_OVERRIDE_FIELD, UNASSESSABLE_FIELD) and isinstance(value, bool | None):
            return value or None
        raise LangCBMError(f"{field!r} cannot be set to {value!r}.")

    def _needs_entry(self, case: ReviewCase, field: str, value: FieldValue) -> bool:
        """Whether `value` changes the field, or confirms the value of another reviewer."""
        source = case.review_state.source_entries.get(field)
        if source is None:
            return value is not None
        return value != case.review_state.values[field] or source.who != self.reviewer

    def _is_applied(self, case: ReviewCase) -> bool:
        return any(entry.id == self.entry_id for entry in case.history)

    def _check_fields_seen(self, case: ReviewCase, fields: Collection[str]) -> None:
        # Either assessment withdraws the other, so the two count as one field.
        fields = {*fields, *(() if ASSESSMENT_FIELDS.isdisjoint(fields) else ASSESSMENT_FIELDS)}
        authors = {
            "you, in another tab," if entry.who == self.reviewer else entry.who
            for entry in case.history
            if entry.id not in self.seen_entry_ids and any(c.field in fields for c in entry.changes)
        }
        if authors:
            raise StaleStateError(
                f"While you had this case open, {format_list(sorted(authors))} changed it."
            )

    def _check_suggestion_seen(self, case: ReviewCase, diagnosis: FieldValue) -> None:
        seen_history = tuple(entry for entry in case.history if entry.id in self.seen_entry_ids)
        label = case.revised.label
        if not diagnosis == label == self.session.get_case(self.row, seen_history).revised.label:
            raise StaleStateError(
                f"Corrections have changed the suggestion to {label or 'nothing'}."
            )

    def _check_nothing_replaced(self, case: ReviewCase, values: Mapping[str, FieldValue]) -> None:
        replaced = [
            f"{format_list(sorted(authors))} recorded {_describe_value(field, value)}."
            for field, value in case.review_state.values.items()
            if values.get(field, value) != value
            and (authors := _get_authors(case, field) - {self.reviewer})
        ]
        if replaced:
            raise ConfirmationRequiredError(" ".join(replaced))

    def _build_entry(
        self,
        case: ReviewCase,
        action: CorrectionAction,
        changes: list[FieldChange],
        undoes: str | None = None,
    ) -> CorrectionEntry:
        return CorrectionEntry(
            id=self.entry_id,
            who=self.reviewer,
            path=case.key.path,
            sha256=case.key.sha256,
            model_version=self.session.model_version,
            foreign=case.original.foreign,
            action=action,
            undoes=undoes,
            changes=tuple(changes),
        )

    def _append_entry(self, entry: CorrectionEntry) -> ReviewCase:
        self.session.corrections.append(entry)
        return self.session.get_case(self.row)


def _get_authors(case: ReviewCase, field: str) -> set[str]:
    """Return who set the current value of `field`, and who has confirmed it since."""
    authors: set[str] = set()
    for entry in get_active_entries(case.history):
        for change in entry.changes:
            if change.field == field:
                is_current = change.new == case.review_state.values[field]
                authors = authors | {entry.who} if is_current else set()
    return authors


def _describe_value(field: str, value: FieldValue) -> str:
    if isinstance(value, bool):
        return (
            "that it cannot be assessed"
            if field == UNASSESSABLE_FIELD
            else "that they vouch for it"
        )
    name = (
        "patient id"
        if field == PATIENT_FIELD
        else field.removeprefix(CONCEPT_FIELD_PREFIX).replace("_", " ")
    )
    return f"“{name}: {format_concept_value(value)}”"


def _enforce_exclusive_assessment(
    case: ReviewCase, values: dict[str, FieldValue]
) -> dict[str, FieldValue]:
    """A case has a diagnosis or is unassessable, so setting one withdraws the other."""
    if values.get(DIAGNOSIS_FIELD) and values.get(UNASSESSABLE_FIELD):
        raise LangCBMError("A case that cannot be assessed has no diagnosis.")
    for field, other_field in (
        (DIAGNOSIS_FIELD, UNASSESSABLE_FIELD),
        (UNASSESSABLE_FIELD, DIAGNOSIS_FIELD),
    ):
        if values.get(field) and other_field in case.review_state.values:
            return values | {other_field: None}
    return values


@dataclass(frozen=True)
class ParsedCorrection:
    """The extractor's result for a typed correction. The fields are JSON keys.

    Attributes:
        concepts: The groups whose value the text determines.
        unplaced: The sentences that match no concept.
        contradicted: The groups about which the text contradicts itself.
        undecided: The groups that the text only negates, leaving several possible values.
    """

    concepts: Annotation
    unplaced: tuple[str, ...]
    contradicted: tuple[str, ...]
    undecided: tuple[str, ...]


def parse_correction_text(
    text: str, current: Annotation, bottleneck: Bottleneck
) -> ParsedCorrection:
    """An affirmed value replaces the current one. A negation removes an any-of group's value."""
    (extraction,) = bottleneck.extractor.extract([text])
    claims_by_statement = bottleneck.extractor.match_statements(
        bottleneck.schema.split_statements(text) or [text]
    )
    all_claims = [
        claim for statement_claims in claims_by_statement.values() for claim in statement_claims
    ]
    concepts, undecided = dict(extraction.concepts), []
    for group in extraction.unanswered:
        group_claims = [
            (concept.value, is_affirmed)
            for concept, is_affirmed in all_claims
            if concept.group == group
        ]
        negated_values, current_value = (
            {value for value, is_affirmed in group_claims if not is_affirmed},
            current.get(group),
        )
        is_only_negated = bool(group_claims) and not any(
            is_affirmed for _, is_affirmed in group_claims
        )
        if (
            is_only_negated
            and isinstance(current_value, tuple)
            and negated_values & set(current_value)
        ):
            concepts[group] = tuple(value for value in current_value if value not in negated_values)
        elif group_claims:
            undecided.append(group)
    return ParsedCorrection(
        concepts, extraction.unmatched, extraction.contradicted, tuple(undecided)
    )
