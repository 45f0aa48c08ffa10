"""The English wording that marks each kind of note, and the wording that marks noise."""

import re

from afterword.backends.local.claims import claims_in
from afterword.backends.local.prose import any_of


def _anywhere(phrases: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z]){any_of(phrases)}", re.I | re.M)


def _at_start(phrases: str) -> re.Pattern[str]:
    return re.compile(rf"^{any_of(phrases)}\b", re.I)


_TOPICS = {
    "preference": _anywhere(r"""
        i(?:'d| would)? (?:really |much )?(?:rather|hate|dislike|(?:like|love)(?! to| you))\b | prefer
        i (?:do not|don'?t) (?:want|like|care) | i (?:only )?want\b(?! to| you) | please don'?t
        always\b | never\b | from now on | in (?:the )?future | remember\b | keep (?:it|them|things)\b
        ^(?:please )?(?:do not|don'?t|stop|avoid|no more)\b
    """),
    "constraint": _anywhere(r"""
        must(?:n't)?\b | ha(?:s|ve) to\b | can(?:no|')t\b | not allowed | requir(?:es|ed|ement) | only works?
        at (?:most|least) | no (?:more|longer|larger) than | limit(?:ed|ation)?\b | deadline
        needs? to (?:be|stay|remain) | should (?:not|never|always|only) | shouldn'?t
        not supported | does(?: not|n't) support | make sure | important\b | gotcha | caveat
    """),
    "decision": _anywhere(r"""
        decid | decision | instead\b | rather than | chose\b | settled on | agreed
        let'?s (?:use|go|keep|stick|do|drop|move|switch|make|call|not|just) | go(?:ing)? with | stick (?:to|with)
        switch(?:ed|ing)? (?:to|from|back) | we should (?:use|keep|go) | we(?:'ll| will)\b
        stays?\b | ^use\b | we use\b | renamed?\b | no longer | on purpose | deliberately | intentionally | trade-?off
    """),
    "failure": _anywhere(r"""
        root cause | the (?:real |actual )?(?:issue|problem|bug|cause|culprit) (?:is|was) | caused by | turn(?:s|ed) out
        fail(?:s|ed|ing|ure)\b | broke | breaks\b | crash | corrupt | regress | timed? out | deadlock | leak | flaky
        (?:did|does|do)(?: not|n'?t) (?:work|help|fix) | wrong\b | bug\b | error\b | mistake
        workaround | revert | that's why
    """),
}

REASON = _anywhere(r"""
    because | since\b | so (?:that|it|we|the|they)\b | otherwise | due to | which (?:means|is why) | the reason
""")
TENTATIVE = _anywhere(r"""
    option [A-E1-5]\b | (?:two|three|a few|several) options | i bet | maybe | perhaps | (?:might|could) be
""")
ROUTINE = _anywhere(r"""
    (?:tests?|checks?|lint|build|ci)\b[^.]{0,20}\b(?:pass(?:e[sd])?|succe\w+|green|clean)\b
    compiles? (?:clean|success) | committed | pushed | no (?:type )?errors
""")
PROPOSAL = _anywhere(r"""
    i(?:'d| would)? (?:recommend|suggest|propose) | my (?:pick|recommendation) | we could
    want me to | sh(?:all|ould) i\b
""")
REQUEST = _at_start(r"""
    (?:can|could|would|will) (?:you|we) | please | let'?s | help | we (?:need|want|should|have to)
    i(?:'d| would)? (?:need|want|like) | i'?m (?:trying|building|working) | (?:the|our|my) goal
""")
SECOND_THOUGHT = _at_start("(?:actually,? )?(?:(?:scrap|scratch|forget) that|on second thoughts?|i changed my mind)")
QUESTION = _at_start("what | why | how | where | when | who | which | is | are | does | do | did | was | were | should")
ANSWER = _at_start("yes | no | right | correct | nope | not quite | it | that | they | this")
ASSENT = _at_start(r"""
    yes | yep | yeah | yup | sure | ok | okay | sounds good | agreed | lgtm | perfect
    go (?:ahead|for it) | do (?:it|that) | please do
""")
# A passage that starts so leans on something that came before it.
DANGLING = _at_start("""
    it | its | this | that | these | those | they | both | which | same | another
    then | but | and | or | so | also | still
""")
# Words that are safe to capitalise; any other may be a name such as npm.
OPENER = _at_start("""
    i | we | you | the | a | an | it | this | that | there | can | could | let | please | make | read | add | remove
    what | why | how | do | don | is | no | yes | if | when | in | for | one | all
""")
PROFANITY = re.compile(r"\b(?:(?:the |as )?fuck\w*|shit\w*|damn\w*|wtf|ffs)\b ?", re.I)

_INTERJECTIONS = any_of(r"""
    ok | okay | alright | all right | sure | got it | understood | exactly | absolutely
    done | all (?:clean|done|set|good) | perfect | great | excellent | nice | cool | awesome | interesting
    good(?: (?:call|catch|point|question|idea|news))?
    i see(?: it| the (?:issue|problem))?(?: now)? | now i (?:see|understand)(?: it)? | found it
    a+h+a? | oh+ | hm+ | um+ | wait | well | so | also | btw | lol | wtf | hey | hi | hello | thanks | thank you | sorry
    you(?:'re| are) (?:absolutely |totally )?(?:right|correct)
""")
INTERJECTION = re.compile(rf"^(?:{_INTERJECTIONS}(?:[,.!:]+\s*| [—–-] |$))+", re.I)
_ABOUT_TO = any_of(r"""
    let me | let's | let us | i'?ll | i will | i(?:'m| am) (?:going|now|\w+ing) | going to | time to
    i (?:also |still )?(?:need|want|should|have to)
    (?:checking|running|looking|reading|writing|verifying|searching|trying|starting|waiting)\b
""")
# An assistant's talk about what it is doing or could do, as opposed to what it found.
NARRATION = _anywhere(rf"""
    ^(?:(?:now|next|first|then|finally|so|but|and|also|actually),? )*{_ABOUT_TO}
    ^now (?:update|fix|add|run|check|create|remove|test|verify|for|the|i need|we need)\b
    let me know | want me to | would you like | if you(?:'d)? (?:want|like) | feel free | happy to | shall i
    ready to help | i can see (?:this|that|the) | ^i understand\b | i can also
    ^here(?:'s| is| are) (?:a|the|what|how|my) [^.]{{0,40}}:$
    ^(?:updated|summary|everything (?:is|looks) \w+|one (?:small |more )*(?:note|thing))[.:!]$
""")
TRAILING_NARRATION = re.compile(r"(?:,| [—–-]|;) (?:so |and |but |then )?(?:let me|let's|i'll|i'm going to)\b.*", re.I)
_BLAND_HEADINGS = any_of(r"""
    summary | changes?(?: made)? | overview | details | notes? | results? | analysis | findings | verification
    what (?:i |was )?(?:changed|did|done) | tl;dr | done
""")
BLAND_HEADING = re.compile(rf"(?:(?:the|my|key|solution|final|quick) )?{_BLAND_HEADINGS}\W*", re.I)


def topic_of(text: str, *, by_person: bool) -> str | None:
    """None when no cue is there. Only a person has preferences."""
    if by_person and any(claim.retracts or (claim.marks_change and claim.given_up) for claim in claims_in(text)):
        return "decision"
    counts = {topic: len(cue.findall(text)) for topic, cue in _TOPICS.items() if by_person or topic != "preference"}
    best = max(counts, key=lambda topic: counts[topic])
    return best if counts[best] else None
