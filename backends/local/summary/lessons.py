"""Lessons: what failed because of the command or the machine, and what then worked. They need no model.

They are worked out from the evidence of the latest sessions, and are not stored. So whatever is forgotten is gone from
them too.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from afterword._text.secrets import MASK
from afterword._text.shell import ASSIGNMENT, job_of, program_index
from afterword._text.strings import fingerprint, one_line, plural, shorten
from afterword._types import Hit
from afterword.backends.local.store import Store
from afterword.backends.local.store.records import Message
from afterword.backends.local.store.sessions import Failure
from afterword.backends.local.summary.remedies import ABOUT_A_WORD, Attempts, Moment, Setback, is_safe, words_of

_SESSIONS, _MOST_IN_BRIEFING, _MOST_SOURCES = 200, 12, 4
_SESSIONS_FOR_ONE_OFF = 60  # A failure that has not come back in so many is not worth a line in every briefing.
_COMMAND_CHARS = 90
_HOST_NAMES = {"codex": "Codex", "claude-code": "Claude Code"}
# Errors that have one well-known remedy, by cause and subject.
_KNOWN = {
    ("shell", "glob"): "In zsh or fish, an unquoted glob with no match aborts the command ({error}). "
    "Quote patterns and URLs, and use `find -name` for files that may not exist.",
    ("shell", "equals"): "In zsh, an unquoted word that starts with `=` fails ({error}). Quote it.",
    ("shell", "status"): "In zsh, `status` cannot be assigned ({error}). Use another name.",
    ("shell", "and"): "Windows PowerShell has no `&&` or `||` ({error}). Use `;`, or separate calls.",
    ("shell", "heredoc"): "PowerShell has no `<<` here-documents ({error}). Pipe a here-string, `@'…'@`, instead.",
    ("lock", "git"): "Git commands that run at the same time collide ({error}). Run them one at a time.",
}
_OF_A_MACHINE = ("program", "option", "module", "setup", "format", "denied", "network")
_DENIED = {"socket": "may not open a socket or port", ".git": "may not write to `.git`", "": "is refused"}


@dataclass(frozen=True)
class Lesson:
    """`sources` are the ids of tool calls. `remedy` is the command that worked, if the line gives one."""

    id: str
    text: str
    sources: tuple[str, ...]
    remedy: str = ""
    reason: str = ""


class _Session(NamedTuple):
    age: int  # how many sessions are newer
    host: str | None
    attempts: Attempts


class _Seen(NamedTuple):
    session: _Session
    setback: Setback


class _Success(NamedTuple):
    at: Moment
    is_sure: bool
    machine: str


class _Found(NamedTuple):
    """`host` is the only one on which the lesson holds. `sessions` is the number in which its command failed."""

    lesson: Lesson
    cue: str
    host: str | None
    sessions: int
    at: float
    has_advice: bool
    is_worth_briefing: bool
    learned_at: float
    lapsed_at: float | None


def for_briefing(store: Store, host: str | None) -> list[Lesson]:
    """The few that recur most, first. With a `host`, those that hold only on another are left out."""
    found = (each for each in _lessons(store) if each.is_worth_briefing and (not host or each.host in (None, host)))
    by_id: dict[str, Lesson] = {}
    for each in found:
        by_id.setdefault(each.lesson.id, each.lesson)
    return list(by_id.values())[:_MOST_IN_BRIEFING]


def not_for_briefing(store: Store, host: str | None) -> Iterator[tuple[Lesson, str]]:
    """The others, each with why it is left out."""
    seen = {each.id for each in for_briefing(store, host)}
    for each in _lessons(store):
        if each.lesson.id not in seen:
            seen.add(each.lesson.id)
            if host and each.host not in (None, host):
                yield each.lesson, "It holds only in another host."
            else:
                why = "There is no room for it." if each.is_worth_briefing else "It mostly works, or failed just once."
                yield each.lesson, why + " It is given when its error comes back." * each.has_advice


def all_lessons(store: Store) -> dict[str, Lesson]:
    """By id. A hook may give one that no briefing has."""
    return {each.lesson.id: each.lesson for each in reversed(_lessons(store))}


def by_cue(store: Store) -> dict[str, list[Hit]]:
    """Every lesson that says what to do, under its error's cue. If it holds on one host only, that is the `speaker`.

    Where the user has pinned or corrected a lesson, their note is the remedy.
    """
    cued: dict[str, list[Hit]] = {}
    replaced = store.records.replaced_lines()
    notes = {note.id: note for note in store.notes.with_ids(replaced.values())}
    for each in _lessons(store, with_replaced=True):
        if note := notes.get(replaced.get(each.lesson.id, "")):
            if not (note.superseded_by or note.hidden):
                cued.setdefault(each.cue, []).append(Hit(id=note.id, text=note.text, speaker=each.host, at=note.at))
        elif each.has_advice:
            at = datetime.fromtimestamp(each.at, UTC)
            cued.setdefault(each.cue, []).append(
                Hit(id=each.lesson.id, text=each.lesson.text, speaker=each.host, at=at)
            )
    return cued


def lifetimes(store: Store) -> list[tuple[Lesson, float, float | None]]:
    """Each lesson, with when it had evidence enough, and when its command was seen to work after all."""
    found = {each.lesson.id: each for each in reversed(_lessons(store, with_lapsed=True))}
    return [(each.lesson, each.learned_at, each.lapsed_at) for each in found.values()]


def first_failures(attempts: Attempts) -> list[Failure]:
    """One of each kind that the session met."""
    first = {each.cue: each for each in sorted(attempts.setbacks, key=lambda each: each.at, reverse=True)}
    return [Failure(_id(cue), each.at[0], each.call, each.command, each.error) for cue, each in first.items()]


def failures_in(conversation: Sequence[Message]) -> dict[str, str]:
    """For a model: by the id of a tool call, a line for each of its commands that failed, with what then worked."""
    attempts, lines = Attempts(), defaultdict[str, list[str]](list)
    for message in conversation:
        if message.call:
            attempts.add(message.call, message.id, message.at.timestamp())
    for each in attempts.setbacks:
        then = {
            "": "",
            "varied": f"; then worked: {each.remedy}",
            "escalated": f"; then worked outside the sandbox: {each.remedy}",
            "moved": f"; then worked in {each.remedy_folder or 'the root of the project'}",
            "prepared": f"; then worked after: {each.remedy}",
        }[each.how]
        lines[each.call].append(f"failed: {each.command} → {each.error}{then}")
    return {call: "\n".join(each) for call, each in lines.items()}


def _id(cue: str) -> str:
    return fingerprint("lesson", cue)


def _lessons(store: Store, *, with_lapsed: bool = False, with_replaced: bool = False) -> list[_Found]:
    found = store.cached("lessons", lambda: _find_lessons(store))
    replaced = {} if with_replaced else store.records.replaced_lines()
    return [each for each in found if (with_lapsed or each.lapsed_at is None) and each.lesson.id not in replaced]


def _find_lessons(store: Store) -> list[_Found]:
    """Those that recur most come first."""
    rows = store.sessions.latest(_SESSIONS)
    sessions = [_Session(age, row.host, _attempts(row.evidence)) for age, row in enumerate(rows) if row.evidence]
    groups: defaultdict[str, list[_Seen]] = defaultdict(list)
    for session in sessions:
        for setback in reversed(session.attempts.setbacks):
            groups[setback.cue].append(_Seen(session, setback))
    found = [
        each
        for cue, group in groups.items()
        for host, seen in _by_host(group)
        if (each := _lesson(cue, host, seen, sessions)) and not store.records.is_forgotten(each.lesson.id)
    ]
    return sorted(found, key=lambda each: (not each.has_advice, -each.sessions, -each.at))


@lru_cache(maxsize=_SESSIONS + 20)  # A turn changes one session.
def _attempts(evidence: str) -> Attempts:
    return Attempts.from_json(json.loads(evidence).get("attempts", {}))


def _by_host(group: Sequence[_Seen]) -> Iterator[tuple[str | None, list[_Seen]]]:
    """What a host's sandbox forbids says nothing about other hosts."""
    is_refusal = group[0].setback.cause in ("denied", "network")
    sandboxed = {host for (_, host, _), each in group if each.how == "escalated" or (is_refusal and host == "codex")}
    for host in dict.fromkeys(each.session.host if each.session.host in sandboxed else None for each in group):
        yield host, [each for each in group if host == (each.session.host if each.session.host in sandboxed else None)]


def _lesson(cue: str, host: str | None, group: Sequence[_Seen], sessions: Sequence[_Session]) -> _Found | None:
    """`group` has the newest first."""
    count, best = len({each.session.age for each in group}), _best_remedy(group)
    setback = best or group[0].setback
    is_known = _has_known_remedy(setback)
    if count < 2 and not (best and _is_proof(best)):
        return None
    failed, remedy = _pair(setback, is_remedied=bool(best), group=group)
    if not (best or is_known or _speaks_for_itself(setback)) or MASK in failed + setback.subject + setback.error:
        return None
    latest = max(each.setback.at for each in group)
    successes = [] if (setback.cause, setback.subject) in _KNOWN else list(_successes(group, sessions, host))
    # A program that one machine lacks may well work on another.
    machine = group[0].session.attempts.machine if setback.cause in _OF_A_MACHINE else ""
    here = (each for each in successes if not (machine and each.machine) or each.machine == machine)
    # It has lapsed once its command has worked twice since, or once for sure.
    since = sorted(each.at[0] for each in here if each.at > latest for _ in range(1 + each.is_sure))
    firsts = sorted({each.session.age: each.setback.at[0] for each in group}.values())
    learned_at = min(firsts[1:2] + ([best.at[0]] if best and _is_proof(best) else []))
    sources = [setback.call, setback.remedy_call if best else "", *(each.setback.call for each in group)]
    lesson = Lesson(
        id=_id(cue),
        text=_text(best or setback, failed, remedy, host, group, is_remedied=bool(best)),
        sources=tuple(dict.fromkeys(filter(None, sources)))[:_MOST_SOURCES],
        remedy="" if is_known else remedy,
        reason=f"It failed in {plural(count, 'session')}{', and the remedy was seen to work' if best else ''}.",
    )
    # What works more often than it fails is a matter of one machine or one checkout. Its error still gets the remedy.
    is_usual = len(successes) <= count and (count > 1 or group[0].session.age < _SESSIONS_FOR_ONE_OFF)
    lapsed_at = since[1] if len(since) > 1 else None
    return _Found(lesson, cue, host, count, latest[0], bool(best or is_known), is_usual, learned_at, lapsed_at)


def _has_known_remedy(setback: Setback) -> bool:
    if setback.cause == "cd":  # Otherwise the folder does not exist.
        return setback.subject.rstrip("/") in setback.folder.split("/")
    return setback.cause in ("ignored", "directory") or (setback.cause, setback.subject) in _KNOWN


def _best_remedy(group: Sequence[_Seen]) -> Setback | None:
    """The safe remedy that most sessions found, in its commonest or else its shortest form."""
    usable = [each for each in group if each.setback.how and _can_be_given(each.setback)]
    votes = Counter(change for change, _ in {(_change(each.setback), each.session.age) for each in usable})
    uses = Counter(each.setback.command for each in usable)

    def merit(setback: Setback) -> tuple[int, ...]:
        is_confined = setback.how != "escalated"
        return votes[_change(setback)], is_confined, uses[setback.command], setback.is_plain, -len(setback.command)

    return max((each.setback for each in usable), key=merit, default=None)


def _change(setback: Setback) -> tuple[str, ...]:
    """What a remedy did, whatever files it named."""
    if setback.how != "varied":
        return setback.how, setback.remedy if setback.how == "prepared" else ""
    old = words_of(setback.command)
    return tuple(word for word in words_of(setback.remedy) if word not in old and not _is_data(word))


def _can_be_given(setback: Setback) -> bool:
    if setback.how == "moved" and setback.remedy_folder.startswith(("/", "~", "$", "..")):
        return False
    if setback.how == "escalated":  # Only its job is named.
        return is_safe(" ".join(job_of(words_of(setback.command))))
    shown = _pair(setback, is_remedied=True)[1]
    is_whole = len(shown) <= _COMMAND_CHARS and not setback.remedy.rpartition(" && ")[0].endswith("…")
    return _has_known_remedy(setback) or (is_whole and is_safe(shown))


def _is_proof(setback: Setback) -> bool:
    """Whether one session is enough."""
    return setback.how == "escalated" or (setback.how != "prepared" and setback.is_plain and not _is_a_trial(setback))


def _is_a_trial(setback: Setback) -> bool:
    """A program that is under work may be given wrong arguments on purpose."""
    words = words_of(setback.command)
    is_built_here = re.search(r"^\./[^/]+(?<!w)$|\b(?:tmp|target|build|dist|out)/", words[program_index(words)])
    is_under_work = is_built_here or job_of(words)[:2] in (["go", "run"], ["cargo", "run"], ["dotnet", "run"])
    return bool(is_under_work) and setback.cause in ("option", "subcommand")


def _speaks_for_itself(setback: Setback) -> bool:
    """Whether it helps to know of the failure, though nothing is known to work instead."""
    is_about_a_word = setback.cause in ("option", "subcommand") or (setback.cause == "program" and not setback.tool)
    return is_about_a_word and not _is_a_trial(setback)


def _successes(group: Sequence[_Seen], sessions: Sequence[_Session], host: str | None) -> Iterator[_Success]:
    """One for each session in which the failing command has worked since it first failed."""
    first = min(each.setback.at for each in group)
    # One that was never remedied may have been a passing fault, of a command that mostly works.
    typical = [each.setback for each in group if each.setback.how] or [each.setback for each in group]
    setbacks = list({(each.command, each.folder): each for each in typical}.values())[:3]
    # That the command worked after a step of setup is the lesson itself.
    prepared = {each.session.age for each in group if each.setback.how == "prepared"}
    keys, word = {each.key for each in setbacks}, setbacks[0].subject if setbacks[0].cause in ABOUT_A_WORD else ""
    program = setbacks[0].tool.partition(" ")[0]
    for session in sessions:
        worked = session.attempts.worked
        if session.age in prepared or host not in (None, session.host):
            continue
        texts = [text for text in worked if word in text and program in text] if word else []
        found = [
            _Success((at[0], at[1]), is_sure, session.attempts.machine)
            for text in {*texts, *keys.intersection(worked)}
            for folder, at, is_sure in [worked[text]]
            if tuple(at) > first and any(each.is_disproved_by(text, folder) for each in setbacks)
        ]
        if found:
            yield max(found)._replace(is_sure=any(each.is_sure for each in found))


def _text(
    setback: Setback, failed: str, remedy: str, host: str | None, group: Sequence[_Seen], *, is_remedied: bool
) -> str:
    """One line: what fails, why, and what to do."""
    error, subject, how = f"“{_inert(setback.error)}”", _inert(setback.subject), setback.how if is_remedied else ""
    sandbox = f"In {_HOST_NAMES.get(host, host)}'s sandbox, " if host else ""
    if known := _KNOWN.get((setback.cause, setback.subject)):
        return known.format(error=error)
    if setback.cause == "cd":
        return f"`cd {subject}` fails when the shell is still there from an earlier call. Use an absolute path."
    if setback.cause == "ignored":
        return f"`{subject}` is ignored by git, so `git add` fails on it. Leave it out."
    if setback.cause == "directory":
        return f"`{subject}` is a directory, not a file. List it first."
    why = {"network": "has no network", "denied": _DENIED.get(subject, f"may not use `{subject}`")}
    if setback.cause == "denied" and (
        variables := re.fullmatch(rf"(?:env )?((?:\w+=\S+ )+){re.escape(failed)}", remedy)
    ):
        return f"{sandbox}`{_inert(setback.tool)}` {why['denied']} ({error}). Set `{variables[1].strip()}`."
    if how == "escalated":
        what = f"{_jobs(group)} {why.get(setback.cause, 'fails')}"
        return f"{sandbox or 'In the sandbox, '}{what} ({error}). Ask for escalated permissions."
    if how == "moved":
        return f"`{failed}` fails in {_place(setback.folder)} ({error}). Run it in {_place(setback.remedy_folder)}."
    advice = {"": "Do without it.", "varied": f"Use `{remedy}` instead.", "prepared": f"It worked after `{remedy}`."}
    if setback.cause == "program" and not setback.tool:
        is_dropped = how == "varied" and setback.subject != job_of(words_of(setback.command))[0] and "/" not in subject
        return f"`{subject}` was not found on the PATH. {advice['' if is_dropped else how]}"
    return f"{sandbox}`{failed}` fails ({error}). {advice[how]}"


def _jobs(group: Sequence[_Seen]) -> str:
    """The two that failed most, of those that then worked outside the sandbox."""
    escalated = (each.setback for each in group if each.setback.how == "escalated" and _can_be_given(each.setback))
    jobs = Counter(" ".join(job_of(words_of(each.command))) for each in escalated)
    return " or ".join(f"`{_inert(shorten(job, 40))}`" for job, _ in jobs.most_common(2))


def _place(folder: str) -> str:
    if folder.startswith(("/", "~", "$", "..")):
        return "another folder"
    return f"`{_inert(shorten(folder, 60))}/`" if folder else "the project root"


def _pair(setback: Setback, *, is_remedied: bool, group: Sequence[_Seen] = ()) -> tuple[str, str]:
    """The failed command and its remedy, without the data and the variables that only that occasion had."""
    old = words_of(setback.command)
    usual = set(old).intersection(*(words_of(each.setback.command) for each in group))
    variables = {word for word in old[: program_index(old)] if ASSIGNMENT.match(word)}
    idle = variables - usual if setback.cause == "format" else variables
    idle |= {"env"} if idle == variables else set()
    failed = shorten(_shown([word for word in old if word not in idle], set(), setback.subject), _COMMAND_CHARS)
    if not is_remedied or setback.how not in ("varied", "prepared"):
        return failed, ""
    if setback.how == "prepared":
        return failed, _inert(setback.remedy)
    before, separator, _ = setback.remedy.rpartition(" && ")
    new = [word for word in words_of(setback.remedy) if word not in idle]
    arguments = list(old[program_index(old) + 1 :])
    if setback.cause == "program" and not setback.tool and arguments and new[-len(arguments) :] == arguments:
        new = [*new[: -len(arguments)], "…"]  # The remedy holds whatever the program is asked to do.
    return failed, _inert(before) + separator + _shown(new, set(new) - set(old), "")


def _shown(words: Sequence[str], added: set[str], subject: str) -> str:
    start, shown = program_index(words), list[str]()
    for index, word in enumerate(words):
        is_value = word in added and index > 0 and words[index - 1] in added and words[index - 1][:1] == "-"
        is_script = index == start + 1 and words[start].startswith(("python", "node", "ruby", "bash", "sh"))
        is_kept = index <= start or word == subject or ((is_value or is_script) and len(word) < 30 and " " not in word)
        word = word if is_kept or not _is_data(word) else "…"
        if word != "…" or shown[-1:] != ["…"]:
            shown.append(word)
    return _inert(" ".join(shown))


def _is_data(word: str) -> bool:
    """Whether it is a path, a pattern or a message."""
    if word.startswith("-") or ASSIGNMENT.match(word):
        return len(word) > 40 or " " in word
    return word not in ("''", '""') and bool(re.search(r"""[/\\'"*$…]|\.\w|^[0-9a-f]{7,}$""", word))


def _inert(text: str) -> str:
    """Text that can neither end its quotation or code span, nor start any markup. A home folder becomes `~`."""
    text = re.sub(r"(?<![\w.])(?:/Users|/home)/[^/\s]+", "~", one_line(text))
    return re.sub(r"[`“”]", "'", text).replace("<", "‹").replace(">", "›")
