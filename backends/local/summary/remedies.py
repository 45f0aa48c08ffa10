"""Follow a session's commands, and pair each that failed because of itself or the machine with what then worked."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any, Literal

from afterword._backend.tool_call import Command, ToolCall
from afterword._text.failures import cue
from afterword._text.secrets import MASK
from afterword._text.shell import (
    ASSIGNMENT,
    UTILITIES,
    VIEWERS,
    base_name,
    has_option,
    job_of,
    parse,
    program_index,
)
from afterword._text.strings import fingerprint

# The command was changed, run outside the sandbox, run in another folder, or run again after a step of setup.
How = Literal["", "varied", "escalated", "moved", "prepared"]
Moment = tuple[float, int]  # The calls of one turn may share a time, so they are also counted.

# Commands with these words are never suggested, even if they worked.
DANGEROUS = re.compile(
    r"\b(?:destroy|delete|drop\w*|prune|purge|reset|rmi?|publish|deploy|force|auto-approve|prod\w*)\b"
)
# Nor is a remedy that gains rights, turns a check off, discards work, or runs what it downloads.
_RECKLESS = re.compile(
    r"""(?ix) \b(?:sudo|doas|su|runas|p?kill(?:all)?|taskkill|chown|dd|mkfs|shred|truncate|eval|iex|remove-item
        |rmdir|del|uninstall|insecure|bypass|unrestricted|privileged|unsafe\w*|dangerous\w*|trusted-host|break-system-packages)\b
      | no-?(?:verify|gpg-sign|check-cert|sandbox) | ssl_?verify | strict-?(?:ssl|host) | gpgsign | hookspath
      | reject_unauthorized | \b(?:husky|skip|gosumdb|goinsecure|ld_preload)= | \bchmod\ (?!u?\+x\b)
      | \bgit\b.*\ (?:-f|clean|restore|checkout\ (?:--|\.)|stash|branch\ -d)(?!\S) | \bpush\b.*\ \+ | \bcurl\b.*\ -\w*k
      | \$\((?!pwd\)) | \b(?:ba|z)?sh\ -\w*c | ://"""
)
# Steps that make a machine ready.
_SETUP = re.compile(
    r"""(?x) \S*(?:npm|yarn|bun|pip3?|uv|poetry|bundle|composer|brew|mise|asdf|rustup|cargo|go|gem|python3?\ -m\ pip)
        (?:\ pip)?\ (?:install|ci|i|sync|mod\ download|component\ add)\b
      | (?:docker[ -]compose\ up|colima\ start|open\ -a\ Docker|corepack\ enable|chmod\ u?\+x)\b"""
)
# Steps that change the shell for the rest of the script.
_ENVIRONMENT = re.compile(r"(?:export|source|\.|unset|(?:nvm|fnm|sdk|rvm) use|conda activate) |\$env:")
_ASKS_ABOUT = re.compile(r"(?:^| )(?:which|where|type|command -v|man|help|--help|-h|--version|version|install)(?: |$)")
_NAMES_ONLY = r"add|show|list|info|view|search|remove|-[^-m]"  # The program after one of these is not run.
_OPTION = re.compile(r"--?[A-Za-z][\w-]*")
_ONLY_TALKS = re.compile(r"-[vqsx]+$|--(?:verbose|quiet|silent|debug|trace|no-color|tb|reporter|dry-run)")
_CHANGES_PLACE = re.compile(r"-.*(?:offline|cache|user|dir|prefix|local|vendor|frozen|no-sync|no-index|home|store)")
_NAMES_A_PLACE = re.compile(r"(?i)\w*(?:cache|home|dir|path|te?mp|prefix|config|root)\w*=")
_PACKAGE_MANAGERS = frozenset({"npm", "pnpm", "yarn", "bun", "npx", "bunx"})
ABOUT_A_WORD = ("program", "option", "subcommand", "ignored")  # Any command with that word would fail.
_SANDBOXED = ("denied", "network", "setup")
_CALLS_TO_FIND_A_REMEDY = 25
_MOST_FAILURES, _MOST_WORKED, _WORKED_CHARS = 40, 80, 120


@dataclass
class Setback:
    """A command that failed, in the tool `call`. `remedy` is what then worked, in `remedy_call`.

    It `is_plain` if no file was edited in between, so that only the remedy can have made the difference.
    """

    cause: str
    subject: str
    tool: str
    error: str
    command: str
    folder: str
    call: str
    at: Moment
    was_escalated: bool = False
    how: How = ""
    remedy: str = ""
    remedy_folder: str = ""
    remedy_call: str = ""
    is_plain: bool = True
    is_open: bool = True
    setup: str = ""  # the latest step of setup since the failure
    tried: list[str] = field(default_factory=list)  # what ran before any edit, and failed for another reason
    others: list[str] = field(default_factory=list)  # the call's other commands, which may have fed this one

    @property
    def cue(self) -> str:
        return cue(self.cause, self.subject, self.tool)

    @property
    def key(self) -> str:
        """What it would be called in `Attempts.worked`. A command whose end was cut off is the same as no other."""
        return "" if self.command.endswith("…") else _as_key(self.command)

    def is_disproved_by(self, text: str, folder: str) -> bool:
        """Whether a command that worked has the very thing that made this one fail."""
        if text == self.key:
            return folder == self.folder or self.cause not in ("subcommand", "folder", "module", "directory")
        if self.cause not in ABOUT_A_WORD or self.subject not in text or " && " in text:
            return False
        old, new = words_of(self.command), words_of(text)
        if self.cause == "program" and not self.tool:
            return self.subject in new[: program_index(new) + 1] and "PATH=" not in text
        is_same_job = job_of(old) == job_of(new) and old[program_index(old)] == new[program_index(new)]
        if self.cause == "ignored":
            return is_same_job  # Even by force, which shows that the file is wanted.
        if self.cause == "option":
            return is_same_job and has_option(new, self.subject)
        return is_same_job and folder == self.folder and self.subject in new and not _varies(self, old, new)


@dataclass
class Attempts:
    """One session's setbacks, and the commands that worked in it, which may show that another's lesson has lapsed.

    Each of `worked` has the command's folder, when it last worked, and whether an exit status proves that.
    """

    setbacks: list[Setback] = field(default_factory=list)
    worked: dict[str, tuple[str, Moment, bool]] = field(default_factory=dict)
    calls: int = 0
    machine: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Attempts":
        setbacks = [Setback(**each | {"at": tuple(each["at"])}) for each in fields.get("setbacks", ())]
        return cls(setbacks, fields.get("worked", {}), fields.get("calls", 0), fields.get("machine", ""))

    def add(self, call: ToolCall, id: str, at: float) -> None:
        waiting = [each for each in self.setbacks if each.is_open]
        if call.kind == "edit" and call.status != "failed":
            for setback in waiting:
                setback.is_plain = False
        if not call.commands:
            return
        self.calls, self.machine = self.calls + 1, call.commands[0].machine or self.machine
        for setback in waiting:
            setback.is_open = self.calls - setback.at[1] <= _CALLS_TO_FIND_A_REMEDY
        for command, text in _successes(call):
            for setback in waiting:
                if setback.is_open:
                    _try_as_remedy(setback, command, text, id)
            if not command.escalated:
                self._note_success(command, text, at)
        for command in call.commands:
            if command.cause:
                self._note_failure(command, call, id, at)
            elif command.status == "failed":
                for setback in waiting:
                    _note_other_failure(setback, command, id)

    def _note_success(self, command: Command, text: str, at: float) -> None:
        program, *arguments = text.split() or [""]
        if program in UTILITIES and arguments[1:]:  # These are run all the time, and only their options can be wrong.
            text = " ".join([program, *(word for word in arguments if word[0] == "-" and _OPTION.fullmatch(word))])
        is_sure = command.status == "ok" and command.text.startswith(program)
        self.worked.pop(key := _as_key(text), None)
        self.worked[key] = command.folder, (at, self.calls), is_sure
        if len(self.worked) > _MOST_WORKED:
            del self.worked[next(iter(self.worked))]

    def _note_failure(self, command: Command, call: ToolCall, id: str, at: float) -> None:
        kind = command.cause, command.subject, command.tool
        others = [each.text for each in call.commands if each is not command][:3] if command.cause == "option" else []
        new = Setback(*kind, command.error, command.text, command.folder, id, (at, self.calls), command.escalated)
        new.others = others
        for old in self.setbacks:
            if (old.cause, old.subject, old.tool, old.command) == (*kind, command.text):
                if old.how or old.is_open:  # A failure outside the sandbox too shows that the sandbox is not the cause.
                    old.at, old.was_escalated = new.at, old.was_escalated or new.was_escalated
                    return
                self.setbacks.remove(old)
                break
        self.setbacks = [*self.setbacks, new][-_MOST_FAILURES:]


@lru_cache(maxsize=4096)
def words_of(text: str) -> Sequence[str]:
    """The command's words, with their quotes, and without the steps that set up its environment."""
    found = [each.words for each in parse(text)] or [[""]]
    return next((words for words in found if not _ENVIRONMENT.match(" ".join(words))), found[-1])


def _as_key(text: str) -> str:
    return text if len(text) <= _WORKED_CHARS else f"{text[:_WORKED_CHARS]} {fingerprint(text, length=6)}"


def is_safe(command: str) -> bool:
    """Whether a command may be suggested. Paths do not count, since a file may well be called `products.py`."""
    without_paths = " ".join(word for word in command.split(" ") if not re.fullmatch(r"[^-=]\S*[/.]\w+/?", word))
    program = job_of(words_of(command))[0]
    return not (MASK in command or _RECKLESS.search(command) or DANGEROUS.search(f"{program} {without_paths}"))


def _successes(call: ToolCall) -> Iterator[tuple[Command, str]]:
    """What worked, each with its text. A pipe hides a status, so a clean end with no known error counts too."""
    is_clean = call.status == "ok" and not any(each.cause for each in call.commands)
    before = ""
    for command in call.commands:
        if _ENVIRONMENT.match(command.text) and "activate && " not in command.text:
            before = f"{command.text} && "
        elif command.status == "ok" or (is_clean and command.status == "unknown"):
            yield command, before + command.text
            yield from ((command, each) for each in command.filters.split(" | ") if each)


def _note_other_failure(setback: Setback, command: Command, call: str) -> None:
    """A command may get past the setback, and then meet a red test."""
    if setback.is_open and command.text == setback.command and setback.cause in ("subcommand", "folder"):
        _try_as_remedy(setback, command, command.text, call)
    elif setback.is_open and setback.is_plain:
        setback.tried = [*setback.tried, command.text][:3]


def _try_as_remedy(setback: Setback, command: Command, text: str, call: str) -> None:
    how: How
    is_same = text == setback.command and bool(setback.key)
    if command.escalated and setback.cause in _SANDBOXED and not setback.was_escalated:
        if not _is_same_job(words_of(setback.command), words_of(text)):
            return
        how = "escalated"
    elif (
        is_same and command.folder != setback.folder and setback.cause in ("subcommand", "folder", "module", "program")
    ):
        how = "moved"
    elif is_same:
        how, text = ("prepared", setback.setup) if setback.setup else ("", "")
    elif _SETUP.match(text) and not _SETUP.match(setback.command):
        setback.setup = text if setback.cause in ("program", "module", "setup", "denied") else ""
        return
    elif _is_variation(setback, command, text):
        how = "varied"
    else:
        return
    setback.how, setback.remedy, setback.is_open = how, text, False
    setback.remedy_folder, setback.remedy_call = command.folder, call
    setback.is_plain = setback.is_plain or command.text in setback.tried


def _is_same_job(old: Sequence[str], new: Sequence[str]) -> bool:
    return job_of(old) == job_of(new)


def _is_variation(setback: Setback, command: Command, text: str) -> bool:
    old, new = words_of(setback.command), words_of(text)
    if _ASKS_ABOUT.search(text) and not _ASKS_ABOUT.search(setback.command):
        return False
    if " && " in text and text.rpartition(" && ")[0] not in setback.command and _is_same_job(old, new):
        return setback.cause in ("program", "module", "setup", "denied")  # It ran in another environment.
    if setback.cause == "option" and job_of(old)[0] in UTILITIES:
        # Such a program is run for many ends. Only the same input shows that this run stands for the failed one.
        inputs = {word for each in (setback.command, *setback.others) for word in _operands(words_of(each))}
        if not (command.text in setback.others or inputs.intersection(_operands(words_of(command.text)))):
            return False
    return _varies(setback, old, new)


def _varies(setback: Setback, old: Sequence[str], new: Sequence[str]) -> bool:
    """Whether the new command is the old one, changed in a way that bears on the cause."""
    subject = setback.subject
    old_core, new_core = old[program_index(old) :], new[program_index(new) :]
    match setback.cause:
        case "option":
            is_dropped = not has_option(new, subject) and _has_same_aim(old_core, new_core)
            return is_dropped or _is_run_otherwise(old, new)
        case "subcommand":
            is_unwrapped = subject in new_core[:2] and len(new_core) < len(old_core) and _ends_with(old_core, new_core)
            is_extended = job_of(old)[0] == job_of(new)[0] and bool(_added(old_core, new_core))
            is_moved_on = subject in new_core and job_of(old) == job_of(new) == list(new_core[: len(job_of(new))])
            if is_extended and is_moved_on:
                is_extended = any(re.match(r"--?(?:w|C|f|F|filter|prefix|cwd|dir)", word) for word in new_core)
            return is_unwrapped or is_extended or _is_renamed(subject, old_core, new_core) or _is_swapped(old, new)
        case "program" if subject in old[: program_index(old)]:  # a wrapper, such as `timeout`
            return subject not in new and old_core == new_core
        case "program" | "module":
            return _is_run_otherwise(old, new)
        case "directory":
            return job_of(new)[0] in ("ls", "find", "tree") and any(word.rstrip("/").endswith(subject) for word in new)
        case "ignored":
            return _is_same_job(old, new) and not any(subject in word for word in new) and set(new) < set(old)
        case "shell" | "lock" | "cd":
            return old != new and setback.cause == "shell" and _bare(old) == _bare(new)
    options = [word for word in _added(old_core, new_core) if word[:1] == "-" and not _ONLY_TALKS.match(word)]
    if setback.cause in ("denied", "network"):  # Another option may only have left out the part that failed.
        options = [word for word in options if _CHANGES_PLACE.match(word)]
    if subject == "sed":
        return _is_same_job(old, new) and has_option(new, "i") and old[-1] == new[-1]
    if subject == "terminal":
        return _is_same_job(old, new) and old[-1] == new[-1] and (has_option(new, "T") or not has_option(new, "t"))
    if setback.cause == "denied" and old_core == new_core:
        return any(_NAMES_A_PLACE.match(word) for word in new if word not in old)
    has_same_arguments = _ends_with(new_core, old_core[1:]) or not old_core[1:]
    return bool(options) or (setback.cause != "network" and has_same_arguments and _is_run_otherwise(old, new))


def _is_run_otherwise(old: Sequence[str], new: Sequence[str]) -> bool:
    """The same job with a new variable, through a launcher such as `uv run`, or by another program."""
    old_start, new_start = program_index(old), program_index(new)
    if _is_same_job(old, new):
        variables = {word for word in new[:new_start] if ASSIGNMENT.match(word)}
        return old[old_start] != new[new_start] or bool(variables.difference(old))
    job, is_utility = job_of(old), job_of(new)[0] in UTILITIES
    starts = (at for at in range(new_start + 1, min(len(new), new_start + 7)) if base_name(new[at]) == job[0])
    is_launched = any(job_of(new[at:]) == job and not re.fullmatch(_NAMES_ONLY, new[at - 1]) for at in starts)
    return (is_launched and not is_utility and job_of(new)[0] != "git") or _is_swapped(old, new)


def _is_swapped(old: Sequence[str], new: Sequence[str]) -> bool:
    """Another program of the same kind with the same arguments: `python3` for `python`, or `grep` for `rg`."""
    (first, *before), (second, *after) = old[program_index(old) :], new[program_index(new) :]
    first, second = base_name(first), base_name(second)
    if first == second:
        return False
    if "-" in first and [second, *after] == [*first.split("-"), *before]:
        return True
    if {first, second} <= _PACKAGE_MANAGERS:
        return [word for word in before if word != "run"] == [word for word in after if word != "run"]
    if {first, second} <= {"rg", "ag", "ack", "grep"}:
        return bool(_operands(before)) and _operands(before)[:1] == _operands(after)[:1]
    if first.rstrip("0123456789.") == second.rstrip("0123456789.") or second == f"g{first}":
        return before[:1] == after[:1]
    is_alike = (first in VIEWERS) == (second in VIEWERS) and (first in UTILITIES) == (second in UTILITIES)
    return is_alike and before == after and len(before) > 1 and not before[0].startswith("-")


def _is_renamed(subject: str, old: Sequence[str], new: Sequence[str]) -> bool:
    """Whether a word much like the unknown one stands in its place, as `test:unit` for `unit-test`."""
    if subject not in old or len(new) <= (at := old.index(subject)) or old[:at] != new[:at] or subject in new:
        return False
    parts, new_parts = (set(re.split(r"[\W_]+", word)) for word in (subject, new[at]))
    is_like = parts <= new_parts or new_parts <= parts or SequenceMatcher(None, subject, new[at]).ratio() >= 0.65
    has_same_files = old[at + 1 :] == new[at + 1 :] and any("/" in word or "." in word for word in old[at + 1 :])
    return (is_like or has_same_files) and not (new_parts - parts) & {"fix", "write", "watch", "update"}


def _has_same_aim(old: Sequence[str], new: Sequence[str]) -> bool:
    if base_name(old[0]) != base_name(new[0]):
        return False
    job, before, after = job_of(old), _operands(old[1:]), _operands(new[1:])
    if job[0] in UTILITIES:  # A filter has no operands. With no option at all, it does not do what was wanted.
        return any(word.startswith("-") for word in new) and (not after or bool(set(before) & set(after)))
    if len(job) > 1:
        return job == job_of(new) and (len(after) < len(job) or len(set(after) & set(before)) >= len(job))
    return set(after) <= set(before) and bool(after or not before[1:])


def _added(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """The words that the new command has besides all those of the old one."""
    return [word for word in new if word not in old] if set(old) <= set(new) else []


def _ends_with(words: Sequence[str], end: Sequence[str]) -> bool:
    return list(words[-len(end) :]) == list(end)


def _operands(words: Sequence[str]) -> list[str]:
    return [word for word in words if not word.startswith("-") and word not in UTILITIES]


def _bare(words: Sequence[str]) -> list[str]:
    return [re.sub(r"""['"\\]""", "", word) for word in words]
