"""The ways in which config, markup and code give a value to a label."""

from afterword._text.secrets import vocabulary
from afterword._text.secrets.labels import Kind, Label, find_labels, name_parts
from afterword._text.secrets.patterns import COLON, END_OF_LABEL, GAP, SPACE, Span, regex
from afterword._text.secrets.reading import secret_at, secret_in_cell
from afterword._text.secrets.values import Link, Value, is_secret

_QUOTE = r"""(?: \\?["'] )"""
_WORD_WITH_DIGIT = r"""[^\s"']{0,64}? \d"""
_EQUALS = r"(?: := | => | [?|]{0,2}=(?![=~]) | ＝ | <-(?=[ ]) )"
_TYPE_NAME = r"(?: &'static[ ] )? [\w&.|?]{1,40}+ (?: [\[<] [\w ,.|\[<]{0,40}+ [\]>?]{1,4} )?"
_DECLARATION = rf"""
    [?!]?:[ ]? {_TYPE_NAME} (?: [ ]\|[ ] \w{{1,16}} ){{0,2}}                          # Python, TypeScript, Rust
  | [ ]{{1,16}} (?: string | (?:As[ ])?String | \[\]byte | N?VARCHAR\(\d{{1,4}}\) )   # Go, Basic, SQL
  | \[\d{{0,4}}\] | [ ]\{{[ a-z;]{{1,32}}\}}                                          # C, and properties in C#
"""
_TYPE = rf"""(?: (?: {_DECLARATION} ) (?= [ \t]{{1,64}}+ = | =["']\w ) )"""
_YAML_TAG = r"(?: (?<=:[ ]) (?: !! | & ) [a-z][\w-]{1,40} [ ] )"
_VALUE_NAME = r"(?i: (?: [a-z]{1,12}: | [a-z_]{0,12} ) value | default | content )"
_VALUE_FIELD = rf"(?: {_QUOTE}? {_VALUE_NAME} {_QUOTE}? [ ]{{0,16}} [:=] | --value [ =] ) {SPACE}"
_OTHER_FIELD = r"""(?: \# | ["']? (?:type|description|sensitive) ["']? [ ]{0,16} [:=] ) [^\n]{1,200}+ \s{1,64}+"""

# These are matched at the end of a label.
_SIGN = rf"{END_OF_LABEL} {_TYPE}? (?P<sign> {SPACE} (?: {_EQUALS} | {COLON} ) (?:{GAP})? {SPACE} ) {_YAML_TAG}?"
_BLOCK_SCALAR = r"""["']? : [ ]{1,8} [|>] [+-]? \d? [ ]{0,8} \n (?P<indent> [ ]{1,64}+ ) (?P<first> [^\n]{1,128} )"""
_PAIRED_VALUE = rf"""
    {_QUOTE}? (?: (?: , | :(?=\n) | [ ]\{{ )? \s{{1,64}}+ (?:{_OTHER_FIELD}){{0,3}} | ,(?={_QUOTE}) ) {_VALUE_FIELD}
"""
_ELEMENT = r"""
    (?: ["']? (?: [ ] [\w:-]{1,32} = ["'] [^"'\n]{0,64} ["'] ){0,4} > (?: \s{0,64}+ <value> )?
      | </(?:key|name|td|th)> \s{0,64}+ <(?:string|value|td)> )
    \s{0,64}+ (?: <!\[CDATA\[ )? (?P<content> [^<\n]{1,512}? ) (?: \]\]> )? \s{0,64}+ </
"""
_NEXT_CELL = rf"""
    {END_OF_LABEL} {SPACE} \| {SPACE} (?P<word> [^\s|]{{1,256}}+ ) {SPACE} \|
    (?P<last> {SPACE} (?: \n(?![|: ]{{0,4}}--) | \Z ) )?    # The row ends here, and is not the headings.
"""
_ONLY_ARGUMENT = r"""\( \s{0,64}+ (?= (?: "[^"\n]*+" | '[^'\n]*+' ) \s{0,64}+ \) )"""
_SECOND_ARGUMENT = rf"{_QUOTE} (?: , | \)[ ](?: or | \|\| | \?\? ) ) \s{{0,64}}+ (?: default= )? (?={_QUOTE})"
_TYPED_INTO_FIELD = r"""["'\]]{1,3} \) \. (?: type | fill | send_?[kK]eys ) \("""
_COMPARISON = rf"{END_OF_LABEL} [ ]? [=!]==? [ ]? (?= {_QUOTE} {_WORD_WITH_DIGIT} )"
_FALLBACK = rf"[ ] (?: \|\| | \?\? ) [ ] (?={_QUOTE})"

# These are matched against what stands before a label.
_VALUE_THEN_NAME = r"""value["']?:[ ]? (?P<value> [^\n]{1,128}? ) [,\n] \s{0,64}+ ["']?(?:name|key)["']?:[ ]?["']? $"""
_IN_TAG = r"""(?: < (?:\w+:)? | [ ](?:name|key)=["'] | <(?:key|name|td|th)> [\w ]* ) $"""
_IN_SETTER = r"""(?i) .* (?: set | put | add | define | get | env | header | fetch ) \w* \( ["']"""

# These are matched at the start of a value.
_PASSPHRASE = r"(?m) [a-z]{2,16} (?: [ ][a-z]{2,16} ){3,23} $"
_LAST_WORD = r"(?m) \S{1,128}+ (?<![,;]) $"


def has_sign(label: Label, text: str) -> bool:
    return bool(regex(_SIGN).match(text, label.end))


def after_sign(label: Label, text: str) -> Span | None:
    """`password=x`, `password: x` or `password: str = "x"`."""
    join = regex(_SIGN).match(text, label.end)
    if not join:
        return None
    sign, start = join["sign"], join.end()
    if label.name == "PASS" and sign == ": ":  # Test runners print this before each test's name.
        is_test = text.startswith(("test", "Test"), start)
        return None if is_test else secret_at(text, start, label, Link.LISTED, must_stand_alone=True)
    if label.kind is Kind.PASSWORD and (phrase := _passphrase_at(text, start)):
        return phrase
    if ":" in sign and _takes_a_name(label):
        return secret_at(text, start, label, Link.SAID)
    is_variable = label.name.isupper()
    if sign == "=":
        return secret_at(text, start, label, Link.SETTING if is_variable or not label.before else Link.ASSIGNED)
    if is_variable and "_" in label.name and sign.strip() == ":" and _is_yaml_scalar(text, start):
        return secret_at(text, start, label, Link.SETTING)
    return secret_at(text, start, label, Link.LISTED)


def in_block_scalar(label: Label, text: str) -> Span | None:
    """YAML's `password: |`, whose value is all the indented lines below it."""
    block = regex(_BLOCK_SCALAR).match(text, label.end)
    label_indent = len(label.before) - len(label.before.lstrip(" -"))
    if not block or len(block["indent"]) <= label_indent:
        return None
    if not is_secret(label, Link.LISTED, Value(block["first"], is_quoted=True)):
        return None
    lines = regex(rf"[^\n]* (?: \n+ [ ]{{{len(block['indent'])}}} [^\n]* )*+").match(text, block.start("first"))
    return lines.span() if lines else None


def in_paired_field(label: Label, text: str) -> Span | None:
    """The label is the content of one field, such as `name`, and the secret is that of another, such as `value`."""
    if pair := regex(_PAIRED_VALUE).match(text, label.end):
        start = pair.end()
    elif ":" in label.before and (pair := regex(_VALUE_THEN_NAME).search(text, max(label.start - 200, 0), label.start)):
        start = pair.start("value")
    else:
        return None
    is_setting = label.name.isupper() and _is_yaml_scalar(text, start)
    return secret_at(text, start, label, Link.SETTING if is_setting else Link.LISTED)


def in_element(label: Label, text: str) -> Span | None:
    if "<" not in label.before or not regex(_IN_TAG).search(label.before):
        return None
    element = regex(_ELEMENT).match(text, label.end)
    if element and is_secret(label, Link.LISTED, Value(element["content"], is_quoted=True)):
        return element.span("content")
    return None


def in_table_row(label: Label, text: str) -> Span | None:
    """The cell after the label's. Only in a row of two cells is a plain word likely to be the value."""
    if not label.before.lstrip().startswith("|") or not (cell := regex(_NEXT_CELL).match(text, label.end)):
        return None
    is_pair = label.before.count("|") == 1 and cell["last"] is not None
    return secret_in_cell(cell["word"], cell.start("word"), label, Link.LISTED if is_pair else Link.BESIDE)


def in_call(label: Label, text: str) -> Span | None:
    """`setPassword("x")`, `put("password", "x")`, `find("#password").fill("x")` or `env.PASSWORD || "x"`."""
    if text.startswith("(", label.end) and (call := regex(_ONLY_ARGUMENT).match(text, label.end)):
        if not _takes_a_name(label):
            return secret_at(text, call.end(), label, Link.SAID)
    elif "(" in label.before and (call := regex(_SECOND_ARGUMENT).match(text, label.end)):
        if regex(_IN_SETTER).fullmatch(label.before):
            return secret_at(text, call.end(), label, Link.LISTED)
        # This may be a list of field names, so the quotes prove nothing.
        return secret_at(text, call.end() + 1, label, Link.BESIDE)
    elif "(" in label.before and (call := regex(_TYPED_INTO_FIELD).match(text, label.end)):
        return secret_at(text, call.end(), label, Link.SAID)
    elif "." in label.name and (fallback := regex(_FALLBACK).match(text, label.end)):
        return secret_at(text, fallback.end(), label, Link.LISTED)
    return None


def in_comparison(label: Label, text: str) -> Span | None:
    """`password == "x"`. Tests and parsers compare with plain words all the time, so the value needs a digit."""
    comparison = regex(_COMPARISON).match(text, label.end)
    return secret_at(text, comparison.end(), label, Link.SAID) if comparison else None


def _takes_a_name(label: Label) -> bool:
    return any(part.lower() in vocabulary.REFERRING_WORDS for part in name_parts(label.name)[:1])


def _passphrase_at(text: str, start: int) -> Span | None:
    """Four or more words that end the line, with none of the small words that a sentence would need."""
    phrase = regex(_PASSPHRASE).match(text, start)
    if phrase and vocabulary.COMMON_WORDS.isdisjoint(phrase[0].split()) and not any(find_labels(phrase[0])):
        return phrase.span()
    return None


def _is_yaml_scalar(text: str, start: int) -> bool:
    """Whether one word ends the line, and is not a type or a member of an object in code."""
    word = regex(_LAST_WORD).match(text, start)
    return word is not None and word[0].strip("\"'").lower() not in vocabulary.COMMON_WORDS
