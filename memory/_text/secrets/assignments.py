"""Find the secret, if there is one, that each label introduces."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from afterword._text.secrets.labels import Label, find_labels
from afterword._text.secrets.patterns import Span


def find(text: str) -> Iterator[Span]:
    masked_up_to = 0
    for label in find_labels(text):
        if label.end <= masked_up_to or text.startswith("/", label.end):  # Part of a secret, or the name of a folder.
            continue
        for find_secret in _forms():
            if span := find_secret(label, text):
                masked_up_to = span[1]
                yield span
                break


@cache
def _forms() -> Sequence[Callable[[Label, str], Span | None]]:
    """From the most exact to the loosest. The first that finds a secret is used."""
    from afterword._text.secrets import prose, syntax  # Most prompts have no label, and each hook is a new process.

    return (
        syntax.in_block_scalar,
        syntax.after_sign,
        syntax.in_paired_field,
        syntax.in_element,
        syntax.in_table_row,
        syntax.in_call,
        syntax.in_comparison,
        prose.on_next_line,
        prose.in_sentence,
        prose.after_space,
        prose.before_label,
        prose.later_in_sentence,
    )
