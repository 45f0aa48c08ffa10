"""Find the secrets in a column of a Markdown table, under a heading that is a label."""

from collections.abc import Iterator

from afterword._text.secrets.labels import Kind, Label, find_labels
from afterword._text.secrets.patterns import Span, regex

_TABLE = r"""(?m)
    ^ (?P<headings> [^\n|]*+ \| [^\n]*+ ) \n
    [ |:]*+ --[ |:-]*+
    (?P<rows> (?: \n [^\n|]*+ \| [^\n]*+ )++ )
"""
_ONE_WORD = r"[ ]*+ (?P<word> \S++ ) [ ]*+"


def find(text: str) -> Iterator[Span]:
    if "|" not in text or "--" not in text:
        return
    for table in regex(_TABLE).finditer(text):
        labels = [_label_of(heading) for heading in table["headings"].split("|")]
        if not any(labels):
            continue
        row_start = table.start("rows")
        for row in table["rows"].split("\n"):
            yield from _secrets_in_row(row, row_start, labels)
            row_start += len(row) + 1


def _label_of(heading: str) -> Label | None:
    """The label must end the heading: "Password" is one, and "Password policy" is not."""
    heading = heading.strip(" *_`")
    return next((label for label in find_labels(heading) if label.end == len(heading)), None)


def _secrets_in_row(row: str, start: int, labels: list[Label | None]) -> Iterator[Span]:
    from afterword._text.secrets.reading import secret_in_cell  # Few hooks get here.
    from afterword._text.secrets.values import Link

    for label, cell in zip(labels, row.split("|"), strict=False):
        if label and (word := regex(_ONE_WORD).fullmatch(cell)):
            # A column of passwords holds passwords, but one of keys or tokens often holds their names.
            link = Link.LISTED if label.kind is Kind.PASSWORD else Link.SAID
            if span := secret_in_cell(word["word"], start + word.start("word"), label, link):
                yield span
        start += len(cell) + 1
