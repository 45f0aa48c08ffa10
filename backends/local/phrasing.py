"""The English phrasing by which people state a choice, and change it."""

import re

from afterword.backends.local.prose import any_of
from afterword.backends.local.words import wholes

_BREAK = any_of("""
    for | as | in | on | at | to | with | from | after | when | because | since | so | and | but | which | that | it
    instead | now | any ?more | here
""")
_WORD = rf"(?!{_BREAK}(?![\w-]))[^\s,;:!?()—–-][^\s,;:!?()]*(?<!\.)"
_PHRASE = rf"(?:(?:the|a|an|our|my) )?{_WORD}(?: {_WORD}){{0,3}}"
_IN_PLACE_OF = any_of(r"""
    instead of | rather than | no longer | no more | (?<=, )not
    (?:stop|stopped|quit|do ?n[o']t|never|won't|not)(?= (?:us(?:e|ing)|going with)\b)
""")
_LEAVING = any_of(r"""
    drop(?:ped|ping)? | scrap(?:ped)? | ditch(?:ed)? | abandon(?:ed)? | forget(?: about)? | revert(?:ed)?
    rip(?:ped)? out | (?:get|got) rid of | mov\w+ (?:away from|off) | replac(?:ed?|es|ing)
    (?:switch|mov|migrat|renam|chang|upgrad|bump|rais|lower)\w*(?: \S+){0,5}? from | renamed?(?= \S+ to )
""")
GIVEN_UP = re.compile(
    rf"\b(?:{_IN_PLACE_OF}|(?P<leaving>{_LEAVING})) (?:(?:use|using|going with|with|on|to|in) )?(?P<what>{_PHRASE})",
    re.I,
)
_UNDECIDED = any_of(rf"""
    maybe | perhaps | might | some ?day | consider\w* | thinking (?:about|of) | decided against | what if | whether
    ^if | we could | (?:not|never|n't)(?: to| want to| going to)? (?:{_LEAVING}|switch|migrate|move|change)
""")
NO_CLAIM = re.compile(rf"{_UNDECIDED}\b|\?$", re.I)
_TAKING_BACK = any_of(r"""
    on second thoughts? | changed my mind | change (?:of|in) plans? | (?:scratch|scrap|forget) that | after all
    never ?mind | (?:was|is) a (?:mistake|bad idea) | ^stop \w+ing | (?:pushed|postponed|delayed) (?:back )?(?:to|until)
    (?:is|are) (?:\w+ ){0,5}now(?=\W*$) | (?:is|are) now (?:fine|ok|allowed)
""")
RETRACTION = re.compile(rf"\b{_TAKING_BACK}\b", re.I)
ADJUSTMENT = re.compile(r"\b(?:set|make|change|raise|lower|bump|increase|reduce|now)\b.*\d", re.I)
# A choice or a rule, as opposed to a report of what happened.
CHOICE = re.compile(
    r"\b(?:us(?:e|es|ing)|let'?s|we'll|will|decided|chose|always|never|must|should|support|set)\b", re.I
)
_CHANGING = any_of("""
    now | actually | instead | any ?more | no longer | from now on | going forward | after all | these days
    change (?:of|in) plans? | second thoughts? | scratch that | correction | updated? | switch(?:ed|ing)? | moved
    migrated | changed
""")
CHANGE = re.compile(rf"\b{_CHANGING}\b", re.I)
# After a rename, the old identifier is wrong wherever it stands.
RENAME = re.compile(r"\brenamed\b.{0,60} from \S+[/._-]\S+ to ", re.I)
_CHOOSES = any_of(r"""
    us(?:e|es|ing) | prefers? | go(?:ing)? with | chose | choose | pick(?:ed)? | stick (?:to|with)
    (?:switch|migrat)\w*(?: back| over)? to
""")
# Verbs that take one object at a time: a service listens on one port, though it may use many things.
_HOLDS_ONE = any_of(r"""
    (?:deploy|run|listen|live|work|host|stor|locat|bas|sav|ke(?:ep|pt))\w*(?: \w+){0,3}? (?:with|on|in|at|to)
    (?:written|built|scheduled|pinned|owned|managed|maintained) (?:with|on|in|at|to|by)
    (?:set|defaults?|changed|moved|renamed) to | called | named
""")
SLOT = re.compile(
    rf"^(?P<subject>.{{0,80}}?)\b"
    rf"(?:(?P<chooses>{_CHOOSES})|(?:(?:is|are) (?:now )?)?(?P<one>{_HOLDS_ONE})|is|are|should be|must be) "
    rf"(?:now |actually )?(?:(?:on|at|in) )?(?P<value>{_PHRASE})(?P<purpose>[^,;:(—]*)",
    re.I,
)
REASON = re.compile(r"\b(?:because|since|so|but|which)\b.*", re.I)
FILLER = wholes("""
    use using prefer go chose pick stick switch migrate move change replace drop scrap ditch abandon forget revert stop
    actually instead rather longer anymore please always never ok okay yes decide decision agree want need think plan
    make set raise lower bump increase reduce run going mind thought scratch correction update forward today back well
    right final project repo team lets rip rid get rename
""")
VAGUE_SUBJECTS = wholes("issue problem error fix bug reason cause result thing one question answer point code step")
SINGULAR_SUBJECTS = wholes("default favourite favorite current preferred name version port limit timeout owner manager")
