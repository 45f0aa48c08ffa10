"""Tell what a user typed from what they pasted, and find the sentences that they plainly meant to last.

When in doubt, both tests say no. A missed rule costs little, but an agent would obey a false one.
"""

import re
from collections.abc import Iterator

from afterword._text.strings import one_line
from afterword.backends.local.prose import all_sentences, any_of
from afterword.backends.local.summary.profiles import Profile

_LONGEST_TYPED = 1500  # characters; of a longer message, only the first paragraph counts
_LONGEST_QUOTE = 300
# Code fences, triple-quoted text, block quotes and XML-style elements.
_SET_APART = re.compile(
    r"```.*?(?:```|\Z)|\"\"\".*?(?:\"\"\"|\Z)|^[ \t]*>[^\n]*|<([\w-]{1,40})>.{0,20000}?</\1>", re.S | re.M
)
_QUOTATION = re.compile(r'"[^"]{30,2000}"|“[^“”]{30,2000}”')
# Lines that people rarely type: headings, horizontal rules, mail headers, shell prompts, tracebacks and logs.
_START_OF_PASTE = re.compile(
    any_of(r"""
        ^\#{1,6}[ ] | ^[-=_*]{3,} | ^(?:From|To|Subject|Date):[ ] | ^Dear[ ] | ^[$❯➜][ ] | ^Traceback[ ]
        ^\[?\d{4}[-/]\d\d[-/]\d\d | ^\[\d\d?:\d\d | ^\[?(?:INFO|WARN|WARNING|ERROR|DEBUG)\b
    """),
    re.M,
)
_PASTED_THING = (
    r"(?:e-?mail|mail|letter|post|article|log|output|error|review|comments?|feedback|plan|text|message|readme|docs?"
    r"|ticket|issue)"
)
# Words that introduce pasted text, as in "the reviewer said:" or "summarise this article".
_MENTION_OF_PASTE = re.compile(
    # Before a colon, a weak hint will do. Before a line break, the words must point at what follows.
    rf"\b(?:{_PASTED_THING}|reviewer|following|below|pasted?|says?|said|wrote|sent|got|received|this)\b[^.\n]{{0,60}}?:(?=\s)"
    rf"|\b(?:(?:this|these|following|attached|here's \w+|here is \w+|got an?) (?:\w+ )?{_PASTED_THING}|below|pasted"
    r"|summari[sz]e|translate|proofread|rewrite|this(?=\?))\b[^\n]{0,100}\n",
    re.I,
)
# A sentence that starts or ends with a phrase like "from now on", starts with "remember" and is not about one occasion,
# or starts with "always" or "never". In the last case, `verb` is the next word.
_MARKED_AS_LASTING = re.compile(
    r"^(?:from now on|from here on|going forward|in (?:the )?future)\b"
    r"|^(?!(?:I|it|the|that|this|my|he|she|they)\b).*\b(?:from now on|going forward)\W*$"
    r"|^(?:remember|keep in mind)(?:[:,]| (?:that|to|we|i|always|never)\b)"
    r"(?!.*\b(?:had|was|were|did|yesterday|last week|this|afterwards|when you(?:'re| are)? (?:finish|done))\b)"
    r"|^(?:always|never)(?:,? ever,?)? (?P<verb>[\w']+)",
    re.I,
)
# After "always" or "never", these open a remark and not an order: "never mind", "always fails", "never seen this".
_NOT_AN_ORDER = re.compile(
    any_of(r"""
        \w+[^e]ed | \w{3,}ing | \w+[^su]s | \d+ | mind | again | before | the | an? | on | in | at | with | when | after
        same | so | too | very | good | nice | fine | happy | red | green | slow | empty | null | true | false | zero
        seen | been | had | heard | thought | knew | got | did | was | saw | ran | went | came | made | broke | broken
        said | told | felt | found | took | wrote | meant | understood | done | gone | happens
    """),
    re.I,
)
# A list marker and filler words at the start of a sentence.
_LEAD_IN = re.compile(r"^(?:[-*•] |\d+[.)] )?(?:(?:ok|okay|yes|no|and|also|but|oh|please|pls|btw)\b[,:]? )*", re.I)
_FOR_NOW = re.compile(
    r"\b(?:this time|for now|right now|just this once|today|tonight"
    r"|(?:for|in|on|during) this (?:task|pr|change|session|one|commit|fix|branch))\b",
    re.I,
)
# What a person says of themselves, by kind. The first pattern that matches decides.
_ABOUT_THEMSELVES = {
    "health": r"^(?:I(?:'m| am|'ve| have| was| take)|My)\b.{0,40}\b(?:allerg|pregnan|diabet|intoleran|asthma|diagnos"
    r"|co?eliac|epilep|medication|blood pressure|wheelchair|migraine)",
    "plan": r"^(?:I|We)(?:'m| am|'re| are)? (?:plan(?:ning)?|moving|getting married|training for|saving for)\b",
    "person": r"^(?:My name is|I (?:live|work|study|moved)\b|I(?:'m| am) \d+ years|I have \w+ (?:kids|children))",
    "preference": r"^I(?: (?:prefer|love|hate|dislike|can't stand|don't (?:eat|drink)) (?!it\b|th(?:is|at|e|ese)\b)"
    r"|(?:'m| am) (?:a )?(?:vegetarian|vegan))",
}


def typed_part(message: str) -> str:
    """A user's message without its code blocks and quotations, and cut off where pasted text seems to start."""
    text = _QUOTATION.sub("\n", _SET_APART.sub("\n", message[:50_000]))
    if paste := _START_OF_PASTE.search(text):
        text = text[: paste.start()]
    first_paragraph = text.strip().partition("\n\n")[0]
    if mention := _MENTION_OF_PASTE.search(f"{first_paragraph[:_LONGEST_TYPED]}\n"):
        return first_paragraph[: mention.end()]
    return text if len(text) <= _LONGEST_TYPED else first_paragraph[:_LONGEST_TYPED]


def is_for_now(sentence: str) -> bool:
    return bool(_FOR_NOW.search(sentence))


def is_marked_as_lasting(sentence: str) -> bool:
    marker = _MARKED_AS_LASTING.search(_LEAD_IN.sub("", sentence))
    return bool(marker and not _NOT_AN_ORDER.fullmatch(marker["verb"] or "")) and not is_for_now(sentence)


def lasting_sentences(message: str, profile: Profile) -> Iterator[tuple[str, str]]:
    """The kind and the exact words of each sentence that is worth quoting in a briefing."""
    for sentence in map(one_line, all_sentences(typed_part(message))):
        is_whole = len(sentence.split()) >= 2 and len(sentence) <= _LONGEST_QUOTE and "…" not in sentence
        if not is_whole or sentence.endswith(("?", ":")):
            continue
        if is_marked_as_lasting(sentence):
            yield "rule", sentence.lstrip("-*• ")
        elif not profile.is_about_code and not is_for_now(sentence):
            plain = _LEAD_IN.sub("", sentence).replace("’", "'")
            kinds = [kind for kind, pattern in _ABOUT_THEMSELVES.items() if re.match(pattern, plain, re.I)]
            if kinds:
                yield kinds[0], sentence
