"""The ways in which people give a value to a label: in a sentence, on the next line, or with only a space between."""

from afterword._text.secrets import vocabulary
from afterword._text.secrets.labels import Kind, Label, is_property
from afterword._text.secrets.patterns import COLON, END_OF_LABEL, GAP, SPACE, UNSPACED_SCRIPTS, Span, regex
from afterword._text.secrets.reading import secret_at
from afterword._text.secrets.syntax import has_sign
from afterword._text.secrets.values import Link

_PREPOSITION = r"""
    for | of | on | to | in | at | from | I | we | you | api
  | für | von | vom | zum | zur | voor | van | de[rs]? | du | pour | para | del | d[oai] | della | dell' | d' | per
  | для | от | к
"""
_WHICH_ONE = rf"(?: [ ] (?:{_PREPOSITION}) (?: [ ] | (?<=') ) [\w .@/'-]{{1,48}}? | [ ]api )"  # for the database
_AUXILIARY = r"has | have | been | was | is | will | should | must | got | changed | reset | set | updated | rotated"
_VERB = r"""(?:
    is | was | are | to | as | be | becomes | remains | [-–—→] | ->
  | ist | lautet | heißt | war | auf | luidt | est | c'est | sera | es | era | é | è
  | jest | je | är | là | adalah | это
)"""
_ADVERB = r"now | still | just | currently | actually | simply | set[ ]to | jetzt | maintenant | ahora | agora | nu"
_LINKING = rf"(?: [ ] {_VERB} | ['’]s | ,[ ] (?: it['’]s | it[ ]is | which[ ]is ) )"
_PREDICATE = rf"(?: [ ](?:{_AUXILIARY}) ){{0,3}} {_LINKING} (?: [ ](?:{_ADVERB}) )? (?: [ ]?{COLON} | [ ] )"
_NOT_A_PLACE = r"(?<![ ]in) (?<![ ]on) (?<![ ]в) (?<![ ]на)"  # "stored in Postgres16"

# These are matched at the end of a label, and end where the value starts.
_SENTENCE = rf"(?i) {END_OF_LABEL} {_WHICH_ONE}? (?: {_PREDICATE} | [ ]?{COLON} | [ ]=[ ] ) {SPACE}"
# Where the verb is left out or joined to the label, a value shows itself by being in another script.
_SENTENCE_IN_OTHER_SCRIPT = rf"""
    {END_OF_LABEL} (?: [ ]? [\u0370-\u1dff{UNSPACED_SCRIPTS}]{{1,16}}+ ){{1,5}}+ {_NOT_A_PLACE}
    (?: [ ][-–—] | [ ]?{COLON} | [、，] )? {SPACE}
"""
_VALUE_BELOW = rf"""(?i)
    {END_OF_LABEL} {_WHICH_ONE}? (?: [ ]{_VERB} )? (?P<sign> [ ]?{COLON} | [ ]= )? {SPACE} \n
    (?: {SPACE} (?: ```\w{{0,16}} )? \n ){{0,3}}+     # blank lines, or the start of a code block
    (?: >[ ] | {SPACE} -[ ] )? {SPACE}
"""
_ADJACENT = rf"{END_OF_LABEL} (?: {GAP} | (?<![\x00-\x7f]) )"
_A_FEW_WORDS_LATER = rf"""
    (?P<between> (?: [^\W\d_] | [ ,'’()|*`/-] | [:：](?=[ ]) ){{0,60}}? ) {_NOT_A_PLACE} [ ] [`*]{{0,2}}+
    (?= [^\s`]{{0,64}}? \d )                                                 # The value has a digit,
    (?= [^\s`]{{8,128}}+ (?: (?<=[.,]) | `?[ ]{{0,8}} (?: \n | \Z | [.,|] ) ) )  # and ends its clause.
"""

# These are matched where a value would start, and show that none does.
_DESCRIPTION = r"\S{1,32}? [ +-] (?: hashed | encoded | encrypted | signed | derived | characters | bits | bytes ) \b"
_ANOTHER_SETTING = r"[\w.-]{1,64}+ (?: :(?:\s|\Z) | =[^=\s] ) | [A-Z_]{1,64}+="

# These are matched against what stands before a label on its line.
_AT_LINE_START = r"""[\s>*"'`-]*"""
_IN_COMMAND = r"(?<!\S) (?: ENV | setenv | setx | config(?:ure)?[ ]set | set[ ]-\w+ ) [ ] \S* $"
_GIVING = r"(?i) \b (?: with | use | using | try | tried ) [ ] (?: the[ ] | this[ ] )? $"
_VALUE_FIRST = r"""
    (?<!\S) ["'`]? (?P<value> [^\s"'`]{6,}+ ) ["'`]? [ ] (?:is|as) [ ] (?:the|my|our|your) [ ] (?:\w+[ ])? $
"""
_LONGER_NOUN = r"[ ] (?! for | and | to | on ) \w"  # "Argon2 is the password hasher"


def in_sentence(label: Label, text: str) -> Span | None:
    if has_sign(label, text):  # That value has been judged already.
        return None
    sentence = regex(_SENTENCE).match(text, label.end)
    if not sentence and not text[label.end : label.end + 4].isascii():
        sentence = regex(_SENTENCE_IN_OTHER_SCRIPT).match(text, label.end)
    if not sentence or regex(_DESCRIPTION).match(text, sentence.end()):
        return None
    if label.kind is Kind.KEY and "api" in sentence[0].lower():  # Many languages say "key API".
        label = label._replace(kind=Kind.SECRET)
    start = sentence.end()
    if label.kind is Kind.PASSWORD and sentence[0].rstrip().endswith((":", "：", "是", "为", "為")):
        whole_entry = secret_at(text, start, label, Link.LISTED, must_stand_alone=True)
        return whole_entry or secret_at(text, start, label, Link.SAID)
    return secret_at(text, start, label, Link.SAID)


def on_next_line(label: Label, text: str) -> Span | None:
    if "\n" not in text[label.end : label.end + 64] or not (join := regex(_VALUE_BELOW).match(text, label.end)):
        return None
    # The next line may be a setting of its own, after one that was left empty.
    if regex(_ANOTHER_SETTING).match(text, join.end()):
        return None
    if not join["sign"]:
        if text.startswith(('"', "'"), join.end()):  # The next item of a list.
            return None
        link = Link.BESIDE
    elif regex(_AT_LINE_START).fullmatch(label.before):
        link = Link.LISTED
    else:
        link = Link.SAID
    return secret_at(text, join.end(), label, link, must_stand_alone=True)


def after_space(label: Label, text: str) -> Span | None:
    """A flag, a directive or a command that sets a value, or a terse remark."""
    join = regex(_ADJACENT).match(text, label.end)
    if not join or text.startswith(("-", "=", ":"), join.end()):
        return None
    is_named = label.before.lower().endswith((" the ", " a ", " and ", " or "))  # "the --password option"
    is_flag = label.name.startswith("-") and join[0][:1].isspace() and not is_named
    if is_flag and _is_plain_argument(label, text, join.end()):
        return secret_at(text, join.end(), label, Link.SETTING)
    in_command = ("set" in label.before or "ENV" in label.before) and regex(_IN_COMMAND).search(label.before)
    if is_flag or in_command or label.word in vocabulary.DIRECTIVES:
        return secret_at(text, join.end(), label, Link.LISTED)
    is_given = label.kind is Kind.PASSWORD and regex(_GIVING).search(label.before[-12:])
    return secret_at(text, join.end(), label, Link.SAID if is_given else Link.BESIDE)


def _is_plain_argument(label: Label, text: str, start: int) -> bool:
    """Whether a word follows a flag in a command, which has none of the small words that a sentence would."""
    word = regex(r"[a-z]{6,64}+ (?!\S)").match(text, start)
    if not word or not label.before.strip():
        return False
    return vocabulary.COMMON_WORDS.isdisjoint([*label.before.lower().split(), word[0]])


def before_label(label: Label, text: str) -> Span | None:
    """The one form in which the label comes second: "hunter2 is the password"."""
    if " is " not in label.before and " as " not in label.before:
        return None
    phrase = regex(_VALUE_FIRST).search(label.before)
    if not phrase or regex(_LONGER_NOUN).match(text, label.end):
        return None
    line_start = label.start - len(label.before)
    return secret_at(text, line_start + phrase.start("value"), label, Link.BESIDE)


def later_in_sentence(label: Label, text: str) -> Span | None:
    """No list of verbs covers every wording and language, so a value that is plainly a secret needs none."""
    if label.kind is Kind.KEY or label.name.lower() == "pass":
        return None
    if not regex(r"\d").search(text, label.end, label.end + 128):  # Far quicker than the pattern, which needs one.
        return None
    join = regex(_A_FEW_WORDS_LATER).match(text, label.end)
    if not join or any(map(is_property, join["between"].lower().split())):
        return None
    if label.word.startswith("cred") and "/" in join["between"]:  # "Credentials: user / password"
        label = label._replace(kind=Kind.PASSWORD)
    return secret_at(text, join.end(), label, Link.NEARBY)
