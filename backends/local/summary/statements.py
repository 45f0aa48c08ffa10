"""Boil a message down to the statements in it: no markup, pasted output, narration or pleasantries."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from afterword._text import one_line
from afterword.backends.local.prose import any_of, sentences
from afterword.backends.local.summary import cues
from afterword.backends.local.words import STOP_WORDS

_INLINE_CODE_CHARS = 90
_LONGEST_WORD = 200
# A long line of prose that stops mid-sentence was wrapped by a terminal or an editor.
_HARD_WRAP = re.compile(r"(?<=[^\n`|{};=]{40})(?<! {2}.{20})( [A-Za-z]+,?) *\n {0,3}(?=[a-z$(])")
_BULLET = re.compile(r"\s*(?:[-*•+]|\d{1,2}[.)])\s+(?:\[[ x]\] )?")
_HEADING = re.compile(r"\s*(?:#{1,6} +(.+)|\*\*([^*]{1,90})\*\*:?)\s*$")
_LINK = re.compile(r"!?\[([^\[\]\n]{1,200})\]\([^()\s]{1,500}\)")
_LONG_PATH = re.compile(
    r"(?<![\w:/.])(?:/(?:Users|home|var|private|tmp|opt)|~)(?:/[\w.@+-]+){2,}(?=/[\w.@+-]+/[\w.@+-]+)/"
)
_DECORATION = re.compile(
    "\\*\\*|`|(?<!\\w)\\*(?=\\w)|(?<=\\w)\\*(?![\\w/])|[\u2600-\u27bf\U0001f300-\U0001faff\ufe0f]|^> ?"
)
_MACHINE_LINE = re.compile(
    any_of(r"""
        ^[$❯➜>#%]\s | ^\S+@\S+ .*[$%]\s | ^at \S+ \( | ^File " | ^\[[\w:.-]+\]\s | ^\d+ ?[|:]\s | ^[+-]{3}\s | ^@@
        ^\d{4}-\d\d-\d\d[T ]\d\d: | ^(?:INFO|DEBUG|WARN|TRACE)\b | ^[{}\[\]] | ^// | ^"\w+":\s
        [{};]$ | \S{90}
    """)
)
_DRAWING = re.compile("[│┌└├─═]{2}")
_PASTE_START = re.compile(
    r"^[ \t]{0,8}(?:[$❯➜⠀-⣿] |\S{1,60} git:\(|\S{1,40}@\S{1,40}[ :].{0,80}[$%] |Traceback \(|PS \w:)", re.M
)
_ERROR_LINE = re.compile(r"^[ \t]{0,8}\w{0,30}(?:error|fatal|exception|panic)\b.{0,160}$", re.I | re.M)
_SCREENSHOT = re.compile(r"""['"]?(?<![\w.])/[^\n'"]{0,200}?Screenshot[^\n'"]{0,60}?\.png['"]?""")


@dataclass(frozen=True)
class Statement:
    """`lead` is the heading or the "…:" line that a statement stands under. `opens` is true at a paragraph's start."""

    text: str
    lead: str = ""
    opens: bool = False
    listed: bool = False


def statements(text: str, *, by_person: bool) -> list[Statement]:
    found: list[Statement] = []
    heading = intro = ""
    opens = True
    for kind, line in _lines(_without_pasted_output(text) if by_person else text):
        if kind == "blank":
            opens = True
        elif kind == "heading":
            heading, intro, opens = "" if cues.BLAND_HEADING.fullmatch(line) else line.rstrip(":"), "", True
        elif kind == "code":
            if found and found[-1].text.endswith(":"):
                found[-1] = replace(found[-1], text=f"{found[-1].text} {line}" if line else f"{found[-1].text[:-1]}.")
            intro = ""
        else:
            listed = kind == "item"
            kept = list(_worth_keeping(line, by_person=by_person))
            for sentence in kept:
                found.append(
                    Statement(sentence, (listed and intro) or heading, opens and not (listed and intro), listed)
                )
                opens = False
            if not listed:
                intro = kept[-1].rstrip(":") if kept and kept[-1].endswith(":") and len(kept[-1]) <= 120 else ""
    return found


def _without_pasted_output(text: str) -> str:
    """People seldom fence what they paste. After a shell prompt or a trace, keep the error and any closing remark."""
    text = _SCREENSHOT.sub("", text)
    if not (start := _PASTE_START.search(text)):
        return text
    pasted, _, closing = text[start.start() :].rstrip().rpartition("\n\n")
    error = _ERROR_LINE.search(pasted or closing)
    is_remark = (
        pasted
        and closing.count("\n") < 3
        and not _PASTE_START.search(closing)
        and len(set(closing.lower().split()) & STOP_WORDS) > 1
    )
    return "\n".join([text[: start.start()], error[0].strip() if error else "", closing if is_remark else ""])


def _lines(text: str) -> Iterator[tuple[str, str]]:
    code: list[str] | None = None
    for line in _HARD_WRAP.sub(r"\1 ", text.replace("’", "'")).splitlines():
        if line.lstrip().startswith("```"):
            if code is not None:
                joined = "; ".join(code)
                yield "code", joined if len(joined) <= _INLINE_CODE_CHARS and len(code) <= 2 else ""
            code = [] if code is None else None
        elif code is not None:
            code += [_plain(line)] if line.strip() and not line.lstrip().startswith("#") else []
        elif not line.strip(" \t-=*_|:"):
            yield "blank", ""
        elif len(line) < 200 and (heading := _HEADING.match(line)):
            yield "heading", _BULLET.sub("", _plain(heading[1] or heading[2]), count=1)
        elif line.lstrip().startswith("|"):
            yield "item", _plain(", ".join(cell.strip() for cell in line.strip(" |").split("|")))
        elif bullet := _BULLET.match(line):
            yield "item", _plain(line[bullet.end() :])
        else:
            plain = _plain(line)
            pasted = line.startswith(("    ", "\t")) or (
                len(plain) < 600 and plain.isascii() and _MACHINE_LINE.search(plain)
            )
            yield ("code", "") if pasted or _DRAWING.search(line) else ("text", plain)


def _plain(line: str) -> str:
    return one_line(_DECORATION.sub("", _LONG_PATH.sub("", _LINK.sub(r"\1", line))))


def _worth_keeping(line: str, *, by_person: bool) -> Iterator[str]:
    for sentence in sentences(line):
        sentence = cues.INTERJECTION.sub("", sentence)
        if not by_person:
            if sentence.endswith("?") or cues.NARRATION.search(sentence):
                continue
            sentence = cues.TRAILING_NARRATION.sub(".", sentence)
        is_blob = sentence.isascii() and any(len(word) > _LONGEST_WORD for word in sentence.split())
        if any(character.isalpha() for character in sentence) and not is_blob:
            yield sentence
