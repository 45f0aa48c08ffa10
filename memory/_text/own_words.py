"""Tell what a user typed from what they pasted, and find the sentences that they plainly meant to last.

A paste with no marks can look like anything, so nothing here tries to recognise one. With no model, a sentence counts
only if its whole message has the form of a short typed remark. A missed rule costs little, but an agent would obey a
false one.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache

from afterword._text.injected import answers_in, elements
from afterword._text.sentences import all_sentences, any_of, sentences
from afterword._text.small_talk import is_small_talk
from afterword._text.strings import one_line, shorten


def on_first_use(pattern: str, flags: int = re.I) -> Callable[[], re.Pattern[str]]:
    """Put off compiling a pattern. These are slow to compile, and a hook that only reads the briefing needs none."""
    return cache(lambda: re.compile(pattern, flags))


_LONGEST_TYPED = 1500  # characters; of a longer message, only the start of the first paragraph counts
_LONGEST_REMARK, _LONGEST_QUOTE, _LONGEST_PHRASE = 500, 300, 100
# Stands for a paste whose end was plain to see, so that what follows it can be the user's again.
_SET_ASIDE = "\ufffc"
# Code fences, triple-quoted text, block quotes, and indented lines other than the items of a list.
_BLOCK = on_first_use(
    r"(?P<fence>`{3,}+|~{3,}+|\"{3}|'{3}).*?(?:(?P=fence)|\Z)"
    r"|^[ \t]*+[>│▎][^\n]*"
    r"|^(?: {2}|\t)[ \t]*+(?![-*•] |\d+[.)] )\S[^\n]*",
    re.S | re.M,
)
# A quotation that opens a line and is never closed runs to the end. An apostrophe neither opens nor closes one.
_QUOTATION = on_first_use(
    r"""(?<!\w)"[^"]*+" | [“„][^“”„]*+[”“] | «[^«»]*+» | 「[^「」]*+」 | `[^`\n]*+` | ^["“][^"”“]*+\Z
    | (?<![\w'’])['‘](?=\w)(?:[^'‘’]|(?<=\w)['’](?=\w))*+['’]""",
    re.X | re.M,
)
_MORE_THAN_A_PHRASE = on_first_use(
    r"\w[.!?]\s|\n|(?<![\w=-])(?:always|never|remember|from now on|going forward),? \w",
)
_TEXT = any_of(r"""
    e-?mail | mail | letter | post | article | logs? | output | review | comments? | feedback | text | copy | message
    readme | docs? | ticket | wiki | blog | guide | thread | memo | snippet | announcement | notice | prompt | policy
    sentence | paragraph | draft | answer | advice | line | note | plan
""")
# A sentence that names a text, asks for work on one, or says who wrote one. The text itself may be anywhere near it.
_SPEAKS_OF_A_TEXT = on_first_use(
    r"\b"
    + any_of(rf"""
        (?:this|these|attached|here['’]?s|here[ ]is|got[ ]an?|from[ ](?:the|their|our|an?))[ ](?:\S+[ ]){{0,2}}{_TEXT}
        (?<!\bI[ ])(?<!\byou[ ])(?:says?|said|writes|wrote|sent|replied|posted|announced|reads)
        (?:got|found|saw|received)[ ]this[ ](?:from|on|in) | pasted? | copied | forward(?:ed|ing) | fyi | fwd?
        summari[sz]e | translate | proofread | rephrase | reword | grammar | spelling | wording | tone
        the[ ]following | below | above | thoughts(?=\?) | what[ ]do[ ]you[ ](?:think|make)
        (?:is|does|would)[ ]th(?:is|at)[ ](?:true|right|correct|legit|mean|apply|affect|help|sound|good)
    """)
    + r"\b",
)
# Someone else's wish, as in "the README says to use tabs" or "Bob wants us to squash", up to the user's own reply.
_REPORTED = on_first_use(
    r"\b(?:according to|(?<!\bI )(?<!\bwe )(?<!\bI've )(?<!\bI have )(?<!\bI just )(?<!\bI already )"
    r"(?:says|said|wrote|claims|insists|thinks|suggests|suggested|recommends|(?:tells|told|wants|asked) (?:me|us)))\b"
    r".*?(?=;| but |, so |$)",
)
_CONDITION = on_first_use(r"(?:if|when|whenever)\b")
_FOR_NOW = on_first_use(
    r"\b(?:this (?:time|once|week)|for now|right now|just once|today|tonight|temporarily|for the (?:moment|time being)"
    r"|until (?:further notice|tomorrow|\w+day|I say)|while (?:we|I)(?:'re|'m| are| am)? debug\w*"
    r"|(?:for|in|on|during|of) (?:this|the current) (?:task|pr|pull request|change|session|conversation|chat|one|commit"
    r"|fix|branch|run|ticket|issue|bug|round|demo|experiment|refactor|migration|release)|for this(?=\W*$))\b",
)
_WORDS_IN_A_QUALIFIER = on_first_use(r"\b(?:just|only|but|that|this|is|it|s|ok|though|at|least|I|mean|please)\b|\W")

# A list marker and filler words at the start of a sentence.
_LEAD_IN = on_first_use(
    r"^(?:[-*•] |\d+[.)] )?(?:(?:ok|okay|yes|no|and|also|but|so|oh|hey|please|pls|btw|thanks)\b[,:]? (?:[-–—] )?)*"
)
_OCCASION = r"(?:sessions?|conversations?|chats?|work|tasks?)"
_FROM_NOW_ON = any_of(rf"""
    from[ ](?:now|here|this[ ]point)[ ]on(?:[ ]out)? | (?:going|moving)[ ]forward | henceforth
    (?:now[ ](?:and|or)[ ])?(?:in|for)[ ](?:(?:all|any|every|our)[ ]){{0,2}}(?:future|later)[ ]{_OCCASION}
    in[ ]every[ ](?:session|conversation|chat)
""")
# These speak of the future only at the start of a sentence: "Allow dates in the future" does not.
_IN_FUTURE = any_of(r"""
    (?:in|for)[ ](?:the[ ])?future(?:[ ]reference)? | (?:for[ ])?next[ ]time(?:[ ]and[ ][\w ]{1,20})?(?=[,:])
    as[ ]a[ ]rule | (?:new|standing|permanent)[ ](?:rule|instruction)(?=:)
""")
# What may come before the marker: a request to remember, or a reason.
_OPENING = r"(?:remember(?: this| that)?:?|keep (?:this )?in mind|(?:can|could) you|I\b[^,:]{1,60}, so)"
_ABOUT_THE_FUTURE = (
    rf"(?:{_OPENING} )?(?:{_FROM_NOW_ON}|{_IN_FUTURE})(?:[,:]| [-–—]| that)? (?P<order>.+)",
    rf"(?P<order>.+?),? {_FROM_NOW_ON}(?:,? please)?\W*",
    r"(?P<order>(?:never|don't ever|do not ever) .+) again\W*",
)
# A word that is not listed may be a noun, as in "from now on, lunch starts at noon". Verbs such as "show", "send" and
# "return" are left out, since they mostly say what the product is to do.
_VERBS = """add address align amend annotate answer apologise apologize apply ask assume avoid back be begin book branch
    build bump call cap capitalise capitalize check choose cite clean close comment commit compile confirm convert
    correct count create declare define delete deploy describe document double-check draft drop edit end ensure escape
    explain finish fix flag follow force-push format give group handle import include indent install keep label leave
    limit link lint list look mark measure mention merge mock modify name number omit open order pass pick pin place
    plan prefer prefix publish pull push put quote read rebase recommend refer release remember remind remove rename
    reply report respond restart review round run save search separate set ship sign skip sort speak spell split squash
    stage start stick stop store suggest summarise summarize tag talk target tell test touch translate treat try type
    update use validate verify wait warn work wrap write"""
_WAYS_OF_WORKING = rf"(?:{'|'.join(_VERBS.split())}|(?:show|let)(?= me)|default(?= to)|make(?= sure| \w* ?commits))"
_ORDER = on_first_use(
    r"(?:(?:when|whenever|before|after|if|every time)\b[^,]{1,80}, )?"
    r"(?:(?:please|pls|always|never|ever|only|just|don'?t|do not|(?:can|could) you|you (?:should|must|need to)(?: not)?"
    r"|I(?: want| need|'d like| would like) you to|(?:we|you)(?= use| always| never)),? )*"
    rf"{_WAYS_OF_WORKING} (?P<rest>.+)"
)
# After a word that can also be a noun, these show that it was one: "test results are kept".
_MAIN_VERB = on_first_use(
    r"(?:(?!\b(?:sure|that|which|who|when|if|unless|until|before|after|because|so|whether)\b)[^,;:])*?"
    r"\b(?:is|are|will|must|should|shall|can|may|has|have|gets?|goes|go)\b"
)
# Words that mean nothing without the talk around them.
_REFERENCE = on_first_use(
    r"^(?:(?:\w+ )?(?:it|them)|that)\b|\b(?:this(?! (?:repo|repository|project|codebase)\b)|these|those|there|the same"
    r"|(?:like|with|for|of|to|in|on) that|(?:that|ones?)(?=\W*$)|option \w|the (?:first|second|other|former|latter))\b"
)
_NEXT_REQUEST = on_first_use(rf"(?:now|then|please|(?:can|could) you|I|always|never|don'?t|{_WAYS_OF_WORKING})\b")
_GROUP = on_first_use(r"\b(?:team|all|everyone|folks|colleagues|customers?)[,!:]")
# What a person says of themselves, by kind. The first pattern that matches decides.
_ABOUT_THEMSELVES = {
    "health": r"^(?:I(?:'m| am|'ve| have| was| take)|My)\b.{0,40}\b(?:allerg|pregnan|diabet|intoleran|asthma|diagnos"
    r"|co?eliac|epilep|medication|blood pressure|wheelchair|migraine)",
    "plan": r"^(?:I|We)(?:'m| am|'re| are)? (?:plan(?:ning)?|moving|getting married|training for|saving for)\b",
    "person": r"^(?:My name is|I (?:live|work|study|moved)\b|I(?:'m| am) \d+ years|I have \w+ (?:kids|children))",
    "preference": r"^I(?: (?:prefer|love|hate|dislike|can't stand|don't (?:eat|drink)) (?!it\b|th(?:is|at|e|ese)\b)"
    r"|(?:'m| am) (?:a )?(?:vegetarian|vegan))",
}


def unquoted_parts(message: str) -> list[str]:
    """A user's message, split where something was in tags, fences or quotation marks, and without that.

    Of questions and answers, only the answers are the user's. Of a long message, only the opening is likely to be.
    """
    message = "\n".join(line.rstrip() for line in message[:50_000].splitlines())
    text = _SET_ASIDE.join(map(_without_marked_pastes, answers_in(message) or [message]))
    parts = [part.strip() for part in text.split(_SET_ASIDE)]
    if sum(map(len, parts)) > _LONGEST_TYPED:
        return [shorten(next(filter(None, parts)).partition("\n\n")[0], _LONGEST_REMARK)]
    return parts


def typed_part(message: str) -> str:
    """What a model may quote as the user's. Beside a sentence that speaks of a text, the rest may be that text."""
    parts, kept = unquoted_parts(message), []
    for number, part in enumerate(parts, 1):
        said = all_sentences(part)
        if (pointer := _pointer(said, is_before_paste=number < len(parts))) is None:
            kept.append(part)
        else:
            lead, colon, _ = said[pointer].partition(": ")
            kept += [*said[:pointer], lead] if colon or lead.endswith(":") else [lead]
    return "\n".join(filter(None, kept))


def short_quotations(typed: str) -> list[str]:
    """The quoted phrases that `typed_part` leaves in, because they belong to a sentence of the user's."""
    return [quotation for quotation in _QUOTATION().findall(typed) if not quotation.startswith("`")]


def possible_rules(message: str) -> str:
    """The words that a model may quote for a rule: typed, not for one occasion, and not a report of another's wish."""
    return "\n".join(
        sentence if _is_lasting_order(sentence) or _CONDITION().match(sentence) else _REPORTED().sub("…", sentence)
        for sentence in not_for_now(typed_part(message))
    )


def lasting_sentences(message: str, *, is_personal: bool) -> Iterator[tuple[str, str]]:
    """The kind and the exact words of each sentence that is worth quoting in a briefing.

    Those are rules, and if it `is_personal`, also what the user says of themselves.
    """
    parts = unquoted_parts(message)
    for number, part in enumerate(parts, 1):
        lines = [one_line(line) for line in part.splitlines() if line.strip()]
        if len(part) > _LONGEST_REMARK or not _is_remark(lines, is_before_paste=number < len(parts)):
            continue
        sure = {each for line in lines for each in _orders_in(sentences(line), is_only_line=len(lines) == 1)}
        for sentence in not_for_now(part):
            if len(sentence) > _LONGEST_QUOTE or "…" in sentence:
                continue
            if sentence in sure:
                yield "rule", sentence.lstrip("-*• ")
            elif is_personal and not sentence.endswith(("?", ":")):
                kinds = [kind for kind, form in _ABOUT_THEMSELVES.items() if re.match(form, _plain(sentence), re.I)]
                if kinds:
                    yield kinds[0], sentence


def not_for_now(typed: str) -> Iterator[str]:
    """The sentences that are not limited to one occasion by their own words, their neighbours or their heading."""
    said = [one_line(each) for each in all_sentences(typed)]
    under_temporary_heading = False
    for index, sentence in enumerate(said):
        is_limited = under_temporary_heading or any(map(_is_only_for_now, said[max(index - 1, 0) : index + 2]))
        if not _FOR_NOW().search(sentence) and (not is_limited or "from now on" in sentence.lower()):
            yield sentence
        if sentence.endswith(":"):
            under_temporary_heading = bool(_FOR_NOW().search(sentence))


def _is_only_for_now(sentence: str) -> bool:
    """Whether it has no order of its own, as "Just for now." has none, and so limits the sentences beside it."""
    rest, count = _FOR_NOW().subn("", sentence)
    return bool(count) and not _WORDS_IN_A_QUALIFIER().sub("", rest)


def _orders_in(line: list[str], *, is_only_line: bool) -> list[str]:
    """A typed order ends its remark, or the user goes on to the next request. Amid prose it may be pasted."""
    orders = list(filter(_is_lasting_order, line))
    after = line[line.index(orders[0]) :] if orders and is_only_line else line
    is_typed = all(each in orders or _NEXT_REQUEST().match(each) or is_small_talk(each) for each in after)
    return orders if is_typed else []


def _is_remark(lines: list[str], *, is_before_paste: bool) -> bool:
    """Whether it is just whole sentences, said to the agent. A heading, a greeting or a signature is none."""
    said = [sentence for line in lines for sentence in sentences(line)]
    own = said[:-1] if is_before_paste and said and said[-1].endswith(":") else said
    others = [sentence for sentence in own if not _is_lasting_order(sentence)]
    return (
        _pointer(said, is_before_paste=is_before_paste) is None
        and not any(": " in each or _GROUP().search(each) for each in others)
        and (len(lines) == 1 or all(each.endswith((".", "!")) for each in others))
    )


def _pointer(said: list[str], *, is_before_paste: bool) -> int | None:
    """The index of the first sentence that speaks of a text, other than the marked paste which follows them."""
    for index, sentence in enumerate(said[:-1] if is_before_paste else said):
        if _SPEAKS_OF_A_TEXT().search(sentence) and not _is_lasting_order(sentence):
            return index
    return None


def _is_lasting_order(sentence: str) -> bool:
    """Whether it tells the agent how to work, says in so many words that this is for the future, and stands alone."""
    plain = _plain(sentence)
    marked = next(filter(None, (re.fullmatch(form, plain, re.I) for form in _ABOUT_THE_FUTURE)), None)
    order = _ORDER().fullmatch(marked["order"]) if marked else None
    if not order or plain.endswith(":") or (plain.endswith("?") and not re.search(r"(?i)(?:can|could) you", plain)):
        return False
    rest = re.sub(r"`[^`]*`", "code", order["rest"])
    return not (_MAIN_VERB().match(rest) or _REFERENCE().search(rest))


def _plain(sentence: str) -> str:
    return _LEAD_IN().sub("", sentence[: 2 * _LONGEST_QUOTE]).replace("’", "'")


def _without_marked_pastes(text: str) -> str:
    """Set aside what is inside tags, fences or quotation marks. A short phrase in quotation marks stays."""
    kept, position = [], 0
    for element in elements(text):
        kept += [text[position : element.start], _gap(text, element.start, element.end)]
        position = element.end
    text = _BLOCK().sub(f"\n{_SET_ASIDE}\n", "".join(kept) + text[position:])
    return _QUOTATION().sub(_phrase_or_gap, text)


def _phrase_or_gap(quotation: re.Match[str]) -> str:
    words = quotation[0]
    if words.startswith("`") or (len(words) <= _LONGEST_PHRASE and not _MORE_THAN_A_PHRASE().search(words)):
        return words
    return _gap(quotation.string, *quotation.span())


def _gap(text: str, start: int, end: int) -> str:
    """What replaces a span. Inside a sentence it is an ellipsis, so that neither half is taken for a whole order."""
    before = text[max(start - 4, 0) : start].rstrip(" ")
    if not before or before[-1] in ".!?:\n":
        return f"\n{_SET_ASIDE}\n"
    ends_sentence = text[end - 2] in ".!?" or "\n" in text[start:end]
    return "…\n" if ends_sentence else "…"
