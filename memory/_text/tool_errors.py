"""Recognise an error whose cause lies in the command or the machine, and not in the code under work.

A hook runs this after every shell command, so a pattern is compiled only if the output has its marker.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from afterword._text.strings import printable

_END_CHARS = 6000  # of each end of the output
_MOST_LINES, _MOST_ERRORS = 40, 8
# How hosts begin the result of a call that a hook, a rule or the user stopped.
_REFUSALS = (
    "PreToolUse:",
    "Command blocked by PreToolUse hook",
    "Script error:\nCommand blocked",
    "Script error: Command blocked",
    "Tool execution blocked",
    "Tool execution denied",
    "Denied by preToolUse hook",
)
# Source code, a diff, a test's expectation, a mere warning, or one of our own lessons.
_NOT_AN_ERROR = (
    r"(?i)^\s*(?:\d+\s*[:\t|│→]|[+>]|-(?!\w*sh:)|//|# )|\b(?:assert|expect(?:ed)?\b|want\b|warn(?:ing)?\b)|“"
)

# In a pattern, `s` is the subject. All that a pattern matches is kept, so none may match free text.
_PLACEHOLDERS = {
    "NAME": r"(?<![\w./~\\-])(?P<s>[\w./~\\][\w./\\:@+-]{0,79}?)",
    "WORD": r"""\\?['"`‘]?(?P<s>[\w@./][\w./:@+-]{0,59})(?<![.:])\\?['"`’]?""",
    "FLAG": r"""['"`‘]?(?P<s>-{0,2}[\w][\w.-]{0,39})(?<!\.)['"`’]?""",
    "SHELL": r"(?:\b(?:ba|da|z|k|a)?sh|\(eval\)|\benv|\bmake(?:\[\d\])?|\bxargs):(?: ?(?:line )?\d{1,5}:)? ",
}
# For each cause: a marker in lower case, a pattern, and the subject if the pattern has none. The first match counts.
_SIGNS: dict[str, tuple[tuple[str, str, str], ...]] = {
    "cd": (
        ("no such file or dir", r"cd:(?:\d{1,5}:)? no such file or directory: WORD", ""),
        ("no such file or dir", r"cd: NAME: No such file or directory", ""),
        ("can't cd to", r"can't cd to WORD", ""),
    ),
    "program": (
        ("command not found", r"command not found: WORD", ""),
        ("command not found", r"NAME: command not found", ""),
        (": not found", r"SHELLNAME: not found", ""),
        ("no such file or dir", r"SHELLno such file or directory: WORD", ""),
        ("no such file or dir", r"SHELL['‘]?NAME['’]?: No such file or directory", ""),
        ("is not recognized as", r"WORD is not recognized as (?:an internal|(?:the|a) name of a cmdlet)", ""),
        ("executable file not found", r"WORD: executable file not found", ""),
        ("unknown command", r"fish: Unknown command:? WORD", ""),
        ("failed to spawn", r"Failed to spawn: WORD", ""),
        ("python was not found", r"Python was not found", "python"),
    ),
    "option": (
        ("unknown shorthand flag", r"unknown shorthand flag: FLAG", ""),
        ("unknown primary", r"FLAG: unknown primary or operator", ""),
        (": invalid option", r"(?<= )(?=-)FLAG: invalid option", ""),
        *(
            (f"{adjective} {noun}", rf"{adjective} {noun}(?:s|\(s\))?:? (?:-- )?FLAG", "")
            for adjective, nouns in {
                "unknown": ("flag", "option", "argument", "switch"),
                "unrecognized": ("flag", "option", "argument"),
                "unexpected": ("argument",),
                "invalid": ("option",),
                "illegal": ("option",),
                "bad": ("option",),
                "no such": ("option",),
            }.items()
            for noun in nouns
        ),
        ("provided but not defined", r"flag provided but not defined: FLAG", ""),
        ("which wasn't expected", r"argument FLAG which wasn't expected", ""),
        ("matches parameter name", r"parameter cannot be found that matches parameter name FLAG", ""),
        ("was replaced by", r"Option FLAG was replaced", ""),
    ),
    "subcommand": (
        ("unknown command", r"unknown command:? (?:docker )?WORD", ""),
        ("unknown command", r"WORD: unknown command", ""),
        (" subcommand", r"(?:unrecognized|unknown|no such) subcommand:? WORD", ""),
        ("no such command", r"no such command:? WORD", ""),
        ("' is not a ", r"WORD is not a \w{1,20} command", ""),
        ("invalid choice", r"invalid choice: WORD", ""),
        ("missing script", r"Missing script: WORD", ""),
        ("script not found", r"Script not found WORD", ""),
        ('" not found', r"Command WORD not found", ""),
        ("' not found", r"Task WORD not found", ""),
        ("a script named", r"Couldn't find a script named WORD", ""),
        ("no rule to make", r"No rule to make target WORD(?=\.\s+Stop)", ""),
        ("not contain recipe", r"does not contain recipe WORD", ""),
    ),
    "module": (
        ("no module named", r"No module named WORD", ""),
        ("cannot find module '", r"Cannot find module (?!.[./])WORD", ""),
        ("cannot find package '", r"Cannot find package WORD", ""),
        ("cannot load such file", r"cannot load such file -- WORD", ""),
    ),
    "folder": (
        ("read package.json", r"Could not read package\.json", "package.json"),
        ("no package.json", r"No package\.json(?= .{0,50}found)", "package.json"),
        ("cargo.toml` in", r"could not find `Cargo\.toml`", "Cargo.toml"),
        ("go.mod file not found", r"go\.mod file not found", "go.mod"),
        ("no makefile found", r"no makefile found", "Makefile"),
        ("no configuration file provided", r"no configuration file provided", "compose.yaml"),
        ("find a pyproject", r"could not find a pyproject\.toml", "pyproject.toml"),
        ("pyproject.toml` found", r"No `pyproject\.toml` found", "pyproject.toml"),
        ("not locate gemfile", r"Could not locate Gemfile", "Gemfile"),
        ("there is no pom", r"there is no POM in this directory", "pom.xml"),
    ),
    "directory": (("is a directory", r"NAME: Is a directory", ""),),
    "ignored": (("paths are ignored by", r"paths are ignored by one of your \.gitignore files:\s+WORD", ""),),
    "shell": (
        ("no matches found", r"(?<=\d: )no matches found|(?<=zsh: )no matches found", "glob"),
        ("no matches for wildcard", r"No matches for wildcard", "glob"),
        ("= not found", r"(?<=\d: )={1,9} not found", "equals"),
        ("read-only variable", r"read-only variable: status", "status"),
        ("valid statement separator", r"'(?:&&|\|\|)' is not a valid statement separator", "and"),
        ("after redirection operator", r"Missing file specification after redirection operator", "heredoc"),
    ),
    "lock": (("index.lock': file exists", r"index\.lock': File exists", "git"),),
    "format": (
        ("exec format error", r"exec format error", "binary"),
        ("cannot execute", r"cannot execute(?: binary file|: required file not found)", "binary"),
        ("bad cpu type", r"bad CPU type in executable", "binary"),
        ("bad interpreter", r"bad interpreter", "interpreter"),
    ),
    "setup": (
        ("externally-managed-env", r"externally-managed-environment", "venv"),
        (
            "to the docker",
            r"(?:Cannot|failed to|denied while trying to) connect to the Docker (?:daemon|API)",
            "docker",
        ),
        ("already in use", r"address already in use|port \d{1,5} is already in use", "port"),
        ("is not a tty", r"input device is not a TTY", "terminal"),
        ("heap out of memory", r"JavaScript heap out of memory", "heap"),
        ("err_ossl_evp", r"ERR_OSSL_EVP_UNSUPPORTED", "openssl"),
        ("eresolve", r"ERESOLVE (?:unable to|could not) resolve", "peers"),
        ("is incompatible with", r"engine .node. is incompatible with this module", "version"),
        ("class file major", r"Unsupported class file major version", "version"),
        ("classversionerror", r"UnsupportedClassVersionError", "version"),
        ("requires go >=", r"requires go >= ?[\d.]{1,9}", "version"),
        ("requires rustc", r"requires rustc [\d.]{1,9}", "version"),
        ("a different python", r"requires a different Python", "version"),
        ("java_home is", r"JAVA_HOME is (?:not set|set to an invalid directory)", "java"),
        ("a java runtime", r"Unable to locate a Java Runtime", "java"),
        ("running scripts is disabled", r"running scripts is disabled on this system", "policy"),
        ("codec can't encode", r"'(?:charmap|ascii|gbk|cp\d{3,4})' codec can't encode", "encoding"),
        ("sed: 1: ", r"invalid command code|undefined label|extra characters at the end|expects \\ followed", "sed"),
        (
            "environment variable",
            r"environment variable(?: not found:)? (?-i:(?=.?[A-Z]{2}))WORD(?= is not set|\.?$)",
            "",
        ),
        ("shared librar", r"error while loading shared libraries: WORD", ""),
    ),
    "network": (
        ("no such host", r"(?:lookup [\w.-]{1,60}: )?no such host", ""),
        ("could not resolve", r"Could not resolve (?:host(?:name)?|proxy)(?::? [\w.-]{1,60})?", ""),
        ("getaddrinfo", r"getaddrinfo (?:ENOTFOUND|EAI_AGAIN|failed)", ""),
        ("failure in name resolution", r"Temporary failure in name resolution", ""),
        ("nodename nor servname", r"nodename nor servname provided", ""),
        ("failed to lookup address", r"failed to lookup address information", ""),
        ("network is unreachable", r"Network is unreachable", ""),
        ("error connecting to", r"error connecting to [\w-]{1,30}\.[\w.-]{1,40}", ""),
    ),
    "denied": (
        ("not permitted", r"(?:(?:listen|bind|socket|connect):? (?:EPERM: )?)?operation not permitted", ""),
        ("permission denied", r"permission denied(?! \(publickey| for | to )", ""),
        ("read-only file system", r"read-only file system", ""),
        ("is denied", r"Access is denied|(?<=' )is denied", ""),
    ),
}


class Error(NamedTuple):
    """`quote` is the part of the `line` that says what went wrong. It has fixed words, and at most one name."""

    cause: str
    subject: str
    quote: str
    line: str


def was_refused(output: str) -> bool:
    return output.startswith(_REFUSALS)


def errors_in(output: str) -> list[Error]:
    """What looks like such an error, in order. `blame` tells whether a command raised it, or only showed it."""
    text = output if len(output) <= 2 * _END_CHARS else f"{output[:_END_CHARS]}\n{output[-_END_CHARS:]}"
    lowered = text.lower()
    signs = [(cause, *sign) for cause, signs in _SIGNS.items() for sign in signs if sign[0] in lowered]
    if not signs or was_refused(output):
        return []
    return list(dict.fromkeys(_matches(text, signs)))[:_MOST_ERRORS]


def _matches(text: str, signs: list[tuple[str, str, str, str]]) -> Iterator[Error]:
    lines = text.replace("\r\n", "\n").replace(".gitignore files:\n", ".gitignore files: ").splitlines()
    marked = [line for line in dict.fromkeys(lines) if any(sign[1] in line.lower() for sign in signs)]
    for line in map(printable, marked[:_MOST_LINES]):
        for cause, marker, pattern, subject in signs:
            if marker in line.lower() and (match := re.search(_expanded(pattern), line, re.I)):
                if not re.search(_NOT_AN_ERROR, line[: match.start()] + " … " + line[match.end() :]):
                    yield Error(cause, match.groupdict().get("s") or subject, match[0], line)
                break


def _expanded(pattern: str) -> str:
    for name, part in _PLACEHOLDERS.items():
        pattern = pattern.replace(name, part)
    return pattern
