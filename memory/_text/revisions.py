"""Find what the user said later that may have changed a fact or a rule, with no model.

Words cannot show whether it did. So nothing is replaced: the briefing gives both, and the agent's own model judges.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cache
from typing import NamedTuple, Protocol

from afterword._text.own_words import not_for_now, on_first_use, unquoted_parts
from afterword._text.sentences import any_of, same_text
from afterword._text.small_talk import is_small_talk
from afterword._text.terms import whole_terms

_LONGEST_SENTENCE, _LONGEST_REMARK, _MOST_SHOWN, _MOST_ANNOUNCEMENTS = 200, 500, 2, 20
# A word that is in more of the user's statements than this, such as "test", does not show their subject.
_MOST_USES_OF_A_RARE_WORD = 4
_CHANGE = any_of(r"""
    any[ ]?more | no[ ]longer | no[ ]more | switch(?:ed|ing) | migrat(?:ed|ing) | mov(?:ed|ing) | relocated | renamed
    quit | left | stopp?(?:ed)? | g[ai]ve[ ]up | dropp(?:ed|ing) | ditch\w* | replaced | (?:went|go|going|gone)[ ]back
    retired | lifted | cancell?ed | called[ ]off | postponed | changed | change[ ]of | correction
    scratch[ ]that | never[ ]?mind | after[ ]all | turn(?:s|ed)[ ]out | used[ ]to | outgr[eo]wn? | from[ ]now[ ]on
    going[ ]forward | forget | ignore | disregard | these[ ]days | instead | (?:I|that)[ ]was[ ]wrong
    take[ ](?:that|it)[ ]back | no[ ]need | (?:don['’]?t|do[ ]not)[ ](?:bother|need|have[ ]to)
""")
_SAYS_A_CHANGE = on_first_use(rf"\b{_CHANGE}\b")
# The old choice need not be named, as in "we switched to pnpm".
_ANNOUNCEMENT = on_first_use(
    r"\b(?:I|we)(?:['’]ve|['’]m|['’]re| have| am| are)?(?: (?:just|finally|recently|now|all))? "
    r"(?:(?:switch|migrat|mov|relocat)(?:ed|ing)(?: over| back| away)? (?:to|from|off)|(?:went|gone) back to"
    r"|(?:quit|left|lost|started) (?:my|a)(?: new)? job"
    r"|(?:use|using|live|work|eat)\b.{1,40}\b(?:now|these days|again)\b)"
)
_PERSONAL_NEWS = on_first_use(rf"^(?:\w+,? )?(?:I|we|my|our)\b.*\b(?:{_CHANGE}|again|started|now\W*$|back to)(?!\w)")
_TAKES_BACK = on_first_use(r"\b(?:scratch that|forget (?:that|what I)|ignore (?:that|what I)|just kidding|that back)\b")
_DENIAL = on_first_use(r"\b(?:I|my|we|our)\b.*(?:\b(?:not|no|never)|n['’]t)\b")
_WORD_START = on_first_use(r"\b\w{1,3}")
_NOT_A_SUBJECT = "always never remember please going forward future session use using make sure want like every"


class Note(Protocol):
    """A fact or a rule, and the ids of the messages that it is from."""

    @property
    def text(self) -> str: ...
    @property
    def at(self) -> datetime: ...
    @property
    def speaker(self) -> str | None: ...
    @property
    def sources(self) -> Sequence[str]: ...


class Revision(NamedTuple):
    """A sentence of the user's, with its `message`'s id and time, and the id of their `previous` message."""

    text: str
    speaker: str
    message: str
    at: float
    previous: str


def revising_sentences(message: str) -> list[str]:
    """What could revise something, whatever its subject: any statement of a short remark, or one that says so."""
    said = (sentence for part in unquoted_parts(message) for sentence in not_for_now(part))
    # A question states nothing, but it may follow a statement: "I eat fish again, any recipes?"
    stated = (each.rpartition(", ")[0] if each.endswith("?") else each for each in said if not each.endswith(":"))
    return [
        each
        for each in stated
        if len(each) <= _LONGEST_SENTENCE and not is_small_talk(each)
        if len(message) <= _LONGEST_REMARK or _SAYS_A_CHANGE().search(each)
    ]


def has_sign_of_change(message: str) -> bool:
    """Whether a message is worth keeping at hand, where it would cost too much to read all that the user has said."""
    forms = _SAYS_A_CHANGE(), _ANNOUNCEMENT(), _PERSONAL_NEWS(), _TAKES_BACK(), _DENIAL()
    return any(form.search(sentence) for sentence in revising_sentences(message) for form in forms)


def _subject(note: Note) -> frozenset[str]:
    return whole_terms(_SAYS_A_CHANGE().sub(" ", note.text)) - whole_terms(_NOT_A_SUBJECT)


class Revisions:
    """What the user has said that bears on these notes."""

    def __init__(self, revisions: Iterable[Revision], notes: Iterable[Note]) -> None:
        self._revisions = sorted(revisions, key=lambda each: each.at)
        self.announcements = cache(self._announcements)
        self._sizes: dict[Revision, int] = {}
        self._by_word: defaultdict[str, list[Revision]] = defaultdict(list)
        self._by_previous: defaultdict[str, list[Revision]] = defaultdict(list)
        # Finding terms is slow, so it is spared where no word even starts like one of the notes'.
        starts = {word[:3] for note in notes for word in _subject(note)}
        for revision in self._revisions:
            self._by_previous[revision.previous].append(revision)
            if not (revision.text.isascii() and starts.isdisjoint(_WORD_START().findall(revision.text.lower()))):
                self._sizes[revision] = len(words := whole_terms(revision.text))
                for word in words:
                    self._by_word[word].append(revision)

    def of(self, note: Note) -> list[Revision]:
        """The one or two that are likeliest to have changed the note, in order of time."""
        subject = _subject(note)
        shared: defaultdict[Revision, list[bool]] = defaultdict(list)  # for each word, whether it is rare
        for uses in (self._by_word[word] for word in subject):
            for revision in uses:
                shared[revision].append(len(uses) <= _MOST_USES_OF_A_RARE_WORD)
        ranked = [(2, each) for id in note.sources for each in self._by_previous[id] if _TAKES_BACK().search(each.text)]
        for revision, words in shared.items():
            share, own_share = len(words) / len(subject), len(words) / self._sizes[revision]
            if share < 1 / 4 or revision.at <= note.at.timestamp() or same_text(revision.text, note.text):
                continue
            if own_share >= 1 / 10 and (any(words) or share >= 2 / 3) and _SAYS_A_CHANGE().search(revision.text):
                ranked.append((1, revision))
            elif any(words) and own_share >= 1 / 6 and own_share + share >= 1 / 2:
                ranked.append((0, revision))
        ranked = [(rank, each) for rank, each in ranked if each.speaker == (note.speaker or "user")]
        likeliest = sorted(ranked, key=lambda each: (each[0], each[1].at))[-_MOST_SHOWN:]
        return sorted({revision for _, revision in likeliest}, key=lambda each: (each.at, each.text))

    def _announcements(self, since: float, *, is_personal: bool) -> list[Revision]:
        """The latest. In talk about code, most changes that people speak of are the task's, so fewer forms count."""
        later = (each for each in self._revisions if each.at > since)
        forms = [_ANNOUNCEMENT(), _PERSONAL_NEWS()] if is_personal else [_ANNOUNCEMENT()]
        return [each for each in later if any(form.search(each.text) for form in forms)][-_MOST_ANNOUNCEMENTS:]
