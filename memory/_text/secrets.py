"""The one step between outside text and any disk, model, server or log.

Every pattern starts at a literal or a word's edge and repeats within bounds, so the time is linear.
"""

import re
from collections.abc import Iterable

from afterword._text.strings import printable

MASK = "[REDACTED]"

# An unclosed block hides the rest of the text: better to lose a note than to leak a key.
_PEM = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,40}(?:KEY|KEY BLOCK|CERTIFICATE)-----.*?(?:-----END [A-Z0-9 ]{0,50}-----|\Z)", re.S
)
_PRIVATE_TAG = re.compile(r"<(/?)private>", re.I)

_TOKENS = re.compile(
    r"""(?<![A-Za-z0-9])(?:
      (?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b                         # AWS
    | gh[pousr]_[A-Za-z0-9]{20,} | github_pat_\w{20,}               # GitHub
    | gl(?:pat|dt|rt|ptt)-[\w-]{20,}                                # GitLab
    | sk-(?:ant|proj|svcacct|admin|or)-[\w-]{20,}                   # Anthropic, OpenAI, OpenRouter
    | sk-(?=[\w-]{0,80}?(?:[A-Za-z0-9]{20}|\d[A-Za-z]{1,4}\d))[\w-]{16,}
    | [sr]k_(?:live|test)_[A-Za-z0-9]{16,} | whsec_[A-Za-z0-9+/]{20,}  # Stripe
    | xox[abeprs]-[A-Za-z0-9-]{10,} | xapp-\d-[A-Za-z0-9-]{10,}     # Slack
    | (?<=hooks\.slack\.com/services/)[\w/]{20,}
    | (?<=discord\.com/api/webhooks/)[\w/-]{30,}
    | AIza[\w-]{30,} | ya29\.[\w.-]{20,} | GOCSPX-[\w-]{20,}        # Google
    | (?:npm|hf|gsk|r8|shpat|hsk)_[A-Za-z0-9]{28,}\w* | xai-[A-Za-z0-9]{30,} | pypi-AgE[\w-]{20,}
    | do[por]_v1_[a-f0-9]{40,} | dckr_pat_[\w-]{20,} | hv[sb]\.[\w-]{24,} | AGE-SECRET-KEY-1[A-Z0-9]{40,}
    | SG\.[\w-]{16,64}\.[\w-]{16,}                                  # SendGrid
    | \d{8,10}:AA[\w-]{30,}                                         # Telegram
    | (?<![_-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*                    # JSON Web Token
    )""",
    re.X | re.A,
)

# In each of these the last group to match is the secret, and what stands before it is kept.
_URL_PASSWORD = re.compile(r"://[^\s/:@]{0,256}:([^\s/]{1,512})(?=@[\w\[])")
_URL_TOKEN = re.compile(r"://([\w-]{20,256})(?=@[\w\[])")
_URL_PARAMETER = re.compile(r"[?&](?:key|sig|signature|auth|x-amz-(?:signature|credential))=([^\s&#\"'<>]{8,})", re.I)
_HEADER = re.compile(
    r"""authorization["']?[ \t]{0,8}[:=][ \t]{0,8}["']?
        (?:(?:bearer|basic|token|digest|apikey)[ \t]{1,8}([\w.~+/=-]{6,}) | (?=[\w.~+/=-]{0,64}\d)([\w.~+/=-]{12,}))
      | bearer[ \t]{1,8}(?=[\w.~+/=-]{0,64}\d)([\w.~+/=-]{16,})
      | cookie["']?:[ \t]{0,8}["']?([\w.-]{1,64}=[^\n"']{4,})""",
    re.I | re.X,
)
_COMMAND_LINE = re.compile(
    r"""--(?:password|passwd|token|api-key|secret)[ \t](?![-<$])(?=\S{0,64}[\d_!@\#%^&*])["']?([^\s"']{4,})
      | (?:curl|wget)\b[^\n]{0,200}?[ ](?:-u|--user)[ ]["']?[^\s:"']{1,64}:([^\s"']+)
      | (?:mysql|mysqldump|mariadb)\b[^\n]{0,200}?[ ]-p["']?([^\s"']{4,})
      | sshpass[ ]-p[ ]?["']?([^\s"']+)""",
    re.X,
)
_SECRET_NAME = (
    r"pass(?:word|wd|phrase)|(?<![a-z])(?:pwd|pass)|secret(?:[_-]?key(?:[_-]?base)?)?|token|credentials?"
    r"|(?:api|access|private|account|auth|signing|encryption|license|master)[ _-]?key"
)
_ASSIGNMENT = re.compile(
    rf"""(?P<name>{_SECRET_NAME})\\?["'`*]{{0,2}}
         (?P<sign>[ \t]{{0,8}}(?::=|=>|=(?!=)|:(?!:))[ \t]{{0,8}}
           | [ ](?:is|was|to)[ ] | [ ](?:for|of)[ ][\w .-]{{1,40}}[ ]is[ ])
         (?:\\?"(?P<double>[^"\n]{{1,512}}?)\\?" | '(?P<single>[^'\n]{{1,512}})'
           | `?(?P<bare>[^\s"'`]{{1,256}}+))""",
    re.I | re.X,
)
_REST_OF_VALUE = re.compile(r"""[^\s"'`]+""")
# Most text holds none of these hints, and looking for one is far quicker than running its pattern.
_LONG_WORD = re.compile(r"(?<![\w.+/:-])[\w.+/:-]{15}", re.A)
_NAME_HINTS = ("pass", "pwd", "secret", "token", "credential", "key")
_IN_CONTEXT = (
    (_URL_PASSWORD, ("@",)),
    (_URL_TOKEN, ("@",)),
    (_URL_PARAMETER, ("=",)),
    (_HEADER, ("authorization", "bearer", "cookie")),
    (_COMMAND_LINE, ("--", "curl", "wget", "mysql", "mariadb", "sshpass")),
)
_PLACEHOLDER = re.compile(
    r"\$\{?[A-Za-z_]+\}?|\$\(.*|\$\{\{.*|[<{].*[>}]|%\w+%|\[REDACTED.*|\W*|x+|true|false|none|null|nil|str|string", re.I
)
_CODE = re.compile(r"[A-Za-z_][\w.]*[(\[].*|[a-z_]+(?:\.[A-Za-z_]+)+|[/~]/?[\w./-]*/[\w./-]*")


def redact(text: str, known: Iterable[str] = ()) -> str:
    """Mask secrets, and drop control characters first so that none can hide one.

    `known` are exact values, such as the tokens in the settings.
    """
    text = _without_private_blocks(printable(text))
    for secret in known:
        text = text.replace(secret, MASK)
    text = _PEM.sub(MASK, text)
    if _LONG_WORD.search(text):
        text = _TOKENS.sub(MASK, text)
    lowered = text.lower()
    for pattern, hints in _IN_CONTEXT:
        if any(hint in lowered for hint in hints):
            text = pattern.sub(_mask_last_group, text)
    return _mask_assignments(text) if any(hint in lowered for hint in _NAME_HINTS) else text


def _without_private_blocks(text: str) -> str:
    kept, depth, position = [], 0, 0
    for tag in _PRIVATE_TAG.finditer(text):
        if not tag[1]:
            if not depth:
                kept += [text[position : tag.start()], MASK]
            depth += 1
        elif depth:
            depth, position = depth - 1, tag.end()
    return "".join(kept) + ("" if depth else text[position:])


def _mask_last_group(match: re.Match[str]) -> str:
    group = match.lastindex or 0
    if _PLACEHOLDER.fullmatch(match[group]):
        return match[0]
    return match.string[match.start() : match.start(group)] + MASK + match.string[match.end(group) : match.end()]


def _mask_assignments(text: str) -> str:
    kept, position, resume = [], 0, 0
    while match := _ASSIGNMENT.search(text, resume):
        group = next(name for name in ("double", "single", "bare") if match[name])
        value = match[group].rstrip(".,;)}") if group == "bare" else match[group]
        resume = match.start(group)  # A harmless value may itself hold an assignment.
        if _is_secret(match["name"].lower(), match["sign"], value, quoted=group != "bare"):
            kept += [text[position:resume], MASK]
            rest = _REST_OF_VALUE.match(text, match.end()) if group == "bare" else None
            position = resume = rest.end() if rest else resume + len(value)
    return "".join(kept) + text[position:]


def _is_secret(name: str, sign: str, value: str, *, quoted: bool) -> bool:
    """Tell `password=hunter2` from `password: str`, `token = next(tokens)` and "the secret is patience"."""
    if _PLACEHOLDER.fullmatch(value) or (not quoted and _CODE.fullmatch(value)):
        return False
    if value.lower().replace("_", "").endswith(name.replace("_", "")) and value.isidentifier() and not quoted:
        return False
    random_looking = bool(re.search(r"\d|[a-z][A-Z].*[a-z][A-Z].*[a-z][A-Z]|\w[!@#%^&*+]", value))
    if name.startswith(("passw", "passp")):
        is_prose = sign.strip()[0].isalpha()
        return quoted or random_looking or sign == "=" or (not is_prose and (len(value) >= 12 or "-" in value))
    if sign.strip()[0].isalpha() or " " in value:
        return random_looking and len(value) >= 16 and " " not in value
    if name == "token":  # Also a word of parsers, themes and language models.
        return len(value) >= 8 and not value.isdigit() and (random_looking or (sign == "=" and len(value) >= 12))
    return len(value) >= 6 and (random_looking or sign == "=" or (quoted and name != "pass") or len(value) >= 20)
