"""Secrets that need no label: tokens with a well-known prefix, PEM blocks, and what the user marked as private."""

from collections.abc import Iterator

from afterword._text.secrets.patterns import Span, regex

_PRIVATE_TAG = r"(?i) <(?P<closing>/?)private>"

_BASE64 = r"[A-Za-z0-9+/]"
_MANY_CAPITALS = r"(?= (?: [a-z0-9+/]{0,12}+ [A-Z] ){4} )"  # Unlike a path or a name.
# Line breaks, escaped or not, and the quotes, line numbers and diff marks that come with a paste.
_PEM_MARGIN = r"(?: \\[nr] | [^A-Za-z] ){0,64}?"
_PEM_BODY = rf"""
    {_PEM_MARGIN} (?: MII | {_MANY_CAPITALS} {_BASE64}{{16}} | (?:Proc-Type|Version|Comment): )
  | (?: \n | \\n ) \s{{0,64}} (?: [\w+/=.]{{1,80}}+ (?: \s | \\n ){{1,64}}+ ){{1,8}} -----END
  | .{{0,200}}? (?<!{_BASE64}) {_MANY_CAPITALS} {_BASE64}{{40}}
"""
# A first line with no body is only being named. A body with no last line hides the rest of the text, because it is
# better to lose a note than to leak a key.
_PEM = rf"""(?s)
    -----BEGIN[ ] [A-Z0-9 ]{{0,40}} (?: KEY | KEY[ ]BLOCK | CERTIFICATE ) -----
    (?= {_PEM_BODY} ) .*? (?: -----END[ ] [A-Z0-9 ]{{0,50}} ----- | \Z )
"""

# Every token lies within such a word, and looking for one is far quicker than looking for each token.
_LONG_WORD = r"(?a) (?<![\w.+/:-]) [\w.+/:-]{15,}+"
_TOKEN = r"""(?a) (?<![A-Za-z0-9]) (?:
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
)"""


def find_private_blocks(text: str) -> Iterator[Span]:
    """Blocks may be nested, and one that is not closed runs to the end of the text."""
    if "<" not in text:
        return
    start = depth = 0
    for tag in regex(_PRIVATE_TAG).finditer(text):
        if not tag["closing"]:
            if depth == 0:
                start = tag.start()
            depth += 1
        elif depth > 0:
            depth -= 1
            if depth == 0:
                yield start, tag.end()
    if depth > 0:
        yield start, len(text)


def find_pem_blocks(text: str) -> list[Span]:
    if "-----BEGIN " not in text:
        return []
    return [block.span() for block in regex(_PEM).finditer(text)]


def find_tokens(text: str) -> Iterator[Span]:
    for word in regex(_LONG_WORD).finditer(text):
        for token in regex(_TOKEN).finditer(text, word.start(), word.end()):
            yield token.span()
