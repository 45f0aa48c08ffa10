"""Tell whether a note is another copy of one that the user deleted from MEMORY.md, or corrected there.

A mistake here only hides a note or marks it as superseded, and undoing the edit undoes that too.
"""

from afterword.backends.local.words import overlap, whole_terms

# These say how firmly a thing is meant, and nothing about its subject.
_EMPHASIS = whole_terms("always never remember please must")
_SAME_WORDING, _SAME_SUBJECT = 0.85, 0.6


def is_copy(text: str, edited: str, correction: str | None = None) -> bool:
    """With a `correction`, a text in other words counts too, if it is on the same subject and has what was wrong."""
    if same_text(text, edited):
        return True
    own, old = whole_terms(text), whole_terms(edited)
    if correction is None:
        has_same_numbers = not any(term[0].isdigit() for term in own ^ old)
        return has_same_numbers and min(overlap(own, old), overlap(old, own)) >= _SAME_WORDING
    new = whole_terms(correction)
    wrong, right = old - new, new - old
    if not wrong or not wrong <= own or right & own:
        return False
    own_subject, subject = own - wrong - _EMPHASIS, (old & new) - _EMPHASIS
    return max(overlap(own_subject, subject), overlap(subject, own_subject)) >= _SAME_SUBJECT


def same_text(one: str, other: str) -> bool:
    return one.casefold().rstrip(".! ").split() == other.casefold().rstrip(".! ").split()
