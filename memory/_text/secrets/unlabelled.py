"""Find the secrets that need no label.

They are tokens with a well-known prefix, PEM blocks, what the user marked as private, and whatever stands in a
password's place in a URL, a header, a command, a statement or a call.
"""

from collections.abc import Iterator
from functools import cache

from afterword._text.secrets.patterns import GAP, Span, narrowed, regex
from afterword._text.secrets.values import is_placeholder

# A tag that is only being named stands alone in quotes, before a word such as "element", or after "a".
_PRIVATE_TAG = r"""(?i)
    [`"'] </?private> [`"'] | </?private> [ ] (?: element | tag | marker | node | and[ ]</private> ) s? \b
  | \b an? [ ] <private> (?=[\s.,?]) (?! [^<]{0,2000}+ </private> )
  | (?P<tag> <(?P<closing>/?)private> )
"""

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

# Capitals, small letters, digits and a symbol in one word: people choose that for a password, and for little else.
_STRONG_PASSWORD = r"""(?a)
    (?<! [^\s"'`(=] ) (?= [\w!@\#$%^&*]{8,40}+ (?: [\s"'`)] | [.,;](?!\w) | \Z ) )
    (?! \w+ [\#@$] v?\d+ \b (?![!@\#$%^&*]) )          # an issue, a version or a compiler's name
    (?! [A-Za-z]+ \d{1,2} !+ (?!\w) ) (?! .{0,40}? %[0-9A-F]{2} )   # an exclamation, or part of a URL
    (?= [^\sa-z]*+ [a-z] \S*? [a-z] ) (?= [^\sA-Z]*+ [A-Z] ) (?= [^\s\d]*+ \d )
    [A-Za-z\d]++ [!@\#$%^&] [A-Za-z\d!@\#$%^&*]*+ (?!_)
"""


def find_private_blocks(text: str) -> Iterator[Span]:
    """Blocks may be nested, and one that is not closed runs to the end of the text."""
    start = depth = 0
    for tag in regex(_PRIVATE_TAG).finditer(text):
        if not tag["tag"]:
            continue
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


def find_strong_passwords(text: str) -> Iterator[Span]:
    """Looking for a symbol next to a digit is far quicker than the pattern, which then sees only its surroundings."""
    for symbol in regex(r"[!@\#$%^&] (?: (?<=\d.) | [A-Za-z]{0,40}+ \d )").finditer(text):
        for found in regex(_STRONG_PASSWORD).finditer(text, max(symbol.start() - 40, 0), symbol.start() + 80):
            if found.start() < symbol.start() < found.end():
                yield found.span()


def find_pem_blocks(text: str) -> list[Span]:
    if "-----BEGIN " not in text:
        return []
    return [block.span() for block in regex(_PEM).finditer(text)]


def find_tokens(text: str) -> Iterator[Span]:
    for word in regex(_LONG_WORD).finditer(text):
        for token in regex(_TOKEN).finditer(text, word.start(), word.end()):
            if not is_placeholder(token[0]):
                yield token.span()


# In every pattern here, the last group to match is the secret.
_QUOTED = r"""(?: "([^"\n]{1,256})" | '([^'\n]{1,256})' )"""
_ARGUMENT = rf"""(?: {_QUOTED} | ["']? (?![-<|>\\]) ([^\s"'`]+) )"""
_USER = r"""["']? [^\s:"']{1,64}"""
_USER_AND_PASSWORD = rf"""(?: ["'] [\w.@-]{{1,64}} : ([^\n"']{{1,128}}) ["'](?!\w) | {_USER} : ([^\s"']+) )"""
# The arguments between a program and its flag. They may go on after a backslash, but not into the next command.
_ARGUMENTS = r"(?: \\\n | (?! [ ](?:&&|\|{1,2})[ ] ) [^\n] ){0,300}? (?<=\s)"
_NOT_A_PORT = r"(?! \d{1,5} (?![^\s:]) )"
_CREDENTIAL = r"[\w.~+/=-]"
_HAS_DIGIT = rf"(?= {_CREDENTIAL}{{0,64}} \d )"
# For places that also hold names and numbers: it has a letter, has digits or a symbol, and is not a path.
_LIKE_A_PASSWORD = (
    r"""(?= [^\s_./:]{0,64} [A-Za-z] ) (?= [^\s./:]{0,64} (?: \d\S{0,64}\d | \d[A-Z] | \w[!@\#%^&*] ) )"""
)

_URL_PASSWORD = r":// [^\s/:@]{0,256} : ([^\s/]{1,512}) (?=@[\w\[])"
_URL_TOKEN = r":// ([\w-]{20,256}) (?=@[\w\[])"
_URL_PARAMETER = r"""(?i)
    [?&] (?:key|sig|signature|auth|x-amz-(?:signature|credential)) =
    (?! (?: [a-z]{2,12} [-_.] ){1,4} (?: [a-z]{2,12} | \d{1,6} ) (?![\w%.-]) )    # The key of a ticket or a setting.
    ([^\s&\#"'<>]{8,})
"""
# These names also take words and short ids, so the value must be long, with letters and digits.
_LONG_URL_PARAMETER = r"""(?i)
    [?&\#] (?: k | code | app_?id | [\w-]{0,24} (?: key | sig | signature | hmac | jwt | ticket | session | sid ) )
    (?<! sort_key ) (?<! cache_key ) (?<! ency_key ) (?<! sortkey ) =
    (?= [\w%.~+/-]{0,64}? \d[a-z] ) ([^\s&\#"'<>)]{16,})
"""
_GO_DATA_SOURCE = r"(?<![\w.-]) [\w.-]{1,64}+ : ([^\s/]{1,128}) @(?:tcp|unix)\("
_ORACLE_LOGIN = rf"(?: jdbc:oracle:\w{{1,8}}: | sqlplus {GAP} (?:-\w{{1,8}}[ ])? ) \w{{1,64}} / ([^\s@/]{{1,128}})"
_PGPASS_LINE = r"(?m) ^[\w.*-]{1,128}+ : [56]43\d : [\w*-]{1,64}+ : [\w*-]{1,64}+ : (\S+)"
_NETRC_ENTRY = r"""
    \b (?: machine \s{1,16} \S{1,128}+ | default (?=\s{1,16}login\s) ) \s{1,16}
    (?: login \s{1,16} \S{1,128}+ \s{1,16} password \s{1,16} (\S+) | password \s{1,16} (\S{1,128}+) \s{1,16} login\s )
"""

_AUTHORIZATION = rf"""(?i)
    authorization (?: \\?["']\]? )? [ \t]{{0,32}} (?: => | [:=,] ) [ \t]{{0,32}} (?:\\?["'])?
    (?: (?:bearer|basic|token|digest|apikey|bot) [ \t]{{1,8}} ({_CREDENTIAL}{{6,}}+) (?!\()
      | {_HAS_DIGIT} ({_CREDENTIAL}{{12,}}) )
"""
_BEARER = rf"(?i) bearer [ \t]{{1,8}} {_HAS_DIGIT} ({_CREDENTIAL}{{16,}})"
_COOKIES = r"""([\w.-]{1,64} = [^\n"']{4,})"""
_COOKIE_HEADER = rf"""(?i) cookie (?: ["']?: [ \t]{{0,8}} ["']? | ["'] (?: , | \][ ]?= ) [ ]? ["'] ) {_COOKIES}"""

_IDENTIFIED_BY = r"identified \s{1,16} (?: with \s{1,16} \w{1,40} \s{1,16} )? by \s{1,16} (?: password[ ] )?"
# Unless the value is an SQL string, the start of the statement is needed to tell this from English.
_SQL_USER = rf"""(?i)
    {_IDENTIFIED_BY} '([^'\n]{{1,256}})'
  | (?: (?:create|alter) [ ] (?:user|role) | (?-i:TO) ) [ ] \S{{1,128}}+ \s{{1,16}} {_IDENTIFIED_BY}
    (?: {_QUOTED} | ([^\s;"']+) )
"""
_SECOND_OF_PAIR = rf"""\w , [ ] pass(?:word|wd) [ ] :?= [ ] \(? ["'] [^\n"']{{1,64}} ["'] , [ ] {_QUOTED}"""
_PIN = r"""(?i)
    \b pin (?: [ _]?code | [ ]number )? (?: [ ]is:?[ ] | \*{0,2} [ ]?[:=：] \*{0,2} [ ]? ) (\d{4,8}) \b (?![.-]\d)
"""
_LOGIN_CALL = rf"""(?i)
    (?: (?: auth | credentials? | \.login | authenticate ) (?: [ ]?=[ ]? )? \(
      | getConnection\( [^,\n]{{1,200}}+ ,[ ]? )
    (?: "[^"\n]{{1,64}}" | '[^'\n]{{1,64}}' ) ,[ ]? {_QUOTED} \)
"""
# Drivers take a host, a user and a password, or a data source in place of the host.
_CONNECTING_CALL = rf"""(?i)
    (?: mysqli | connect | \bPDO ) \( (?: (?: "[^"\n]{{1,200}}" | '[^'\n]{{1,200}}' ) ,[ ]? ){{2}} {_QUOTED}
"""
_SIGNING_CALL = rf"""(?i)
    (?: jwt\.(?:sign|verify|encode|decode) | createHmac ) \(
    (?: \{{ [^{{}}\n]{{0,200}}+ \}} | [^,(){{\n]{{1,64}}+ ) ,[ ]? {_QUOTED}
"""
_SIGNING_IN = r"""(?i: \b (?:
    (?: log | sign ) (?: ged | ging | ed | ing )? [ -]? (?: in | on ) (?: to )? | account | cred(?:ential)?s
  | authenticate | get[ ]in(?:to)? | user(?:name)?[ ]?/[ ]?pass(?:word)?
) \b )"""
_SIGN_IN_HINTS = (
    *(f"{verb}{gap}" for verb in ("log", "sign") for gap in ("in", " in", "-in", " on", "on")),
    *(
        "ged in",
        "ged on",
        "ging in",
        "ned in",
        "ning in",
        "account",
        "cred",
        "authenticate",
        "/pass",
        "/ pass",
        "get in",
    ),
)
_LOGIN_NAME = r"""[`"']? [A-Za-z][\w.@+\\-]{1,64}+ [`"']?"""
# "Log in to staging with ana / X". Without spaces round the slash it could be a path, so more is asked of the value.
_LOGIN_PAIR = rf"""
    {_SIGNING_IN} [^\n]{{0,80}}? (?P<as> \b as )? [ ] {_LOGIN_NAME}
    (?: [ ] (?: / | and | (?(as) (?: using | with ) | / ) ) [ ] [`"']?
        (?: {_LIKE_A_PASSWORD} | (?= [A-Za-z_-]{{4,32}} \d++ \b ) )
      | [ ]/[ ] (?= [a-z]{{12,64}} \b )
      | [/:] (?= [^\s/]{{0,64}} [A-Z] ) {_LIKE_A_PASSWORD} )
    (?! [A-Z]{{2,8}} -? \d{{1,5}} \b (?! [!@\#] ) ) ( [^\s"'`,/]{{5,128}} [^\s"'`,./)] ) (?! [\w/] )
"""
# In any program, -p straight after a user is likely to be the password.
_USER_THEN_PASSWORD = rf"(?<!\S) -[uU] {GAP} \S{{1,64}}+ {GAP} -[pP] {GAP} {_LIKE_A_PASSWORD} (?=\S{{6}}) {_ARGUMENT}"
# The value needs a digit or a symbol, because these flags are also named in prose.
_SECRET_FLAG = r"""
    --(?: password | passwd | token | api-key | secret ) [ \t] (?= [^\s"'<$-] \S{0,64} [\d_!@\#%^&*] ) ([^\s"']{4,})
"""
_PIPED_PASSWORD = rf"""
    \b (?:echo|printf) [ ] (?:-n[ ])? (?: {_QUOTED} | ([^\s"'|]{{1,128}}+) ) [ ]?\|[ ]?
    (?= sudo[ ]-S\b | (?:sudo[ ])? chpasswd | [^\n|]{{1,200}}? --(?: password-stdin | with-token ) )
"""


def _command(programs: str, flag_and_secret: str) -> tuple[tuple[str, ...], str]:
    """The rule for a flag that takes a secret in these programs, though it may not in others.

    A name stands for its whole family: `mongo` is also `mongosh` and `mongodump`.
    """
    names = tuple(programs.split())
    return names, rf"\b (?:{'|'.join(names)}) [a-z_]{{0,8}}+ (?![\w.]) {_ARGUMENTS} (?: {flag_and_secret} )"


# A pattern is compiled and run only if the text holds one of the hints before it.
_RULES = (
    (("://",), _URL_PASSWORD),
    (("://",), _URL_TOKEN),
    (("key=", "sig=", "signature=", "auth=", "credential="), _URL_PARAMETER),
    (("?",), _LONG_URL_PARAMETER),
    (("@tcp(", "@unix("), _GO_DATA_SOURCE),
    (("jdbc:oracle", "sqlplus"), _ORACLE_LOGIN),
    ((":543", ":643"), _PGPASS_LINE),
    (("machine", "default"), _NETRC_ENTRY),
    ((", pass",), _SECOND_OF_PAIR),
    (("authorization",), _AUTHORIZATION),
    (("bearer",), _BEARER),
    (("securestring",), rf"(?i) ConvertTo-SecureString [ ] (?: -String[ ] )? {_QUOTED}"),
    (("pk",), r"(?i) (?<![a-z]) pk [\"']? [ ]?[=:][ ]? [\"']? ( 0x [0-9a-f]{64} ) \b"),  # a wallet's private key
    (("pin",), _PIN),
    (("vault login",), r"vault[ ]login[ ] (?=\S{0,64}\d) ([\w.]{16,})"),
    (("cookie",), _COOKIE_HEADER),
    (("rabbitmqctl",), rf"rabbitmqctl [ ] (?:add_user|change_password) [ ] \S{{1,64}}+ [ ] {_ARGUMENT}"),
    (("sudo -s", "chpasswd", "--password-stdin", "--with-token"), _PIPED_PASSWORD),
    (("identified",), _SQL_USER),
    (("auth", "credential", "login(", "getconnection("), _LOGIN_CALL),
    (("mysqli(", "connect(", "pdo("), _CONNECTING_CALL),
    (("jwt.", "createhmac"), _SIGNING_CALL),
    (_SIGN_IN_HINTS, _LOGIN_PAIR),
)
# These are skipped in text that has no flag.
_FLAG_RULES = (
    (("--pass", "--token", "--api-key", "--secret"), _SECRET_FLAG),
    (("-u ",), _USER_THEN_PASSWORD),
    (("sshpass",), rf"sshpass {GAP} -p [ ]? {_ARGUMENT}"),
    (("htpasswd",), rf"htpasswd [ ] -[a-zA-Z]{{0,4}}b[a-zA-Z]{{0,4}} (?: [ ] \S{{1,128}}+ ){{1,2}} [ ] {_ARGUMENT}"),
    _command("curl wget", rf"(?: -[a-zA-Z]{{0,4}}[uU] | --(?:proxy-)?user ) (?: {GAP} | = ) {_USER_AND_PASSWORD}"),
    _command("curl", rf"-u (?=\w) {_USER_AND_PASSWORD}"),
    _command("curl", rf"""(?: -b | --cookie ) {GAP} (?: ["'] {_COOKIES} | ([\w.-]{{1,64}} = [^\s"']{{4,}}) )"""),
    ((" -a ", " --auth "), rf"\b https? [ ] {_ARGUMENTS} (?: -a | --auth ) {GAP} {_USER_AND_PASSWORD}"),
    _command("mysql mariadb 7z unrar", rf"-p (?= \S{{4}} ) {_ARGUMENT}"),
    _command("login mongo", rf"-p (?: {GAP} | (?=[a-zA-Z]{{1,32}}\d) ) {_NOT_A_PORT} {_ARGUMENT}"),
    _command("sqlcmd bcp ipmitool mosquitto zip unzip", rf"-P {GAP} {_ARGUMENT}"),
    _command("redis-cli valkey-cli", rf"(?: -a | AUTH ) {GAP} {_ARGUMENT}"),
    _command("ldap add-generic-password", rf"-w {GAP} {_ARGUMENT}"),
    _command("ssh-keygen", rf"-[NP] {GAP} {_ARGUMENT}"),
    _command("openssl", rf"""(?: -[kK] {GAP} | ["']? pass: ) {_ARGUMENT}"""),
    _command("smbclient rpcclient", rf"""-U [ ]? {_USER} % ([^\s"']+)"""),
    (("secret set",), rf"secret[ ]set {_ARGUMENTS} (?: -b | --body | --value ) {GAP} {_ARGUMENT}"),
)


@cache
def _patterns_by_hint(has_flag: bool) -> dict[str, list[str]]:
    rules = _RULES + _FLAG_RULES if has_flag else _RULES
    return {hint: [each for its, each in rules if hint in its] for hints, _ in rules for hint in hints}


def find_in_places(text: str) -> Iterator[Span]:
    """Find the secrets that are known by their place in a URL, a header, a command, a statement or a call."""
    lowered = narrowed(text.lower())
    has_flag = " -" in text or "--" in text or "\n-" in text
    by_hint = _patterns_by_hint(has_flag)
    for pattern in {pattern for hint in filter(lowered.__contains__, by_hint) for pattern in by_hint[hint]}:
        for match in regex(pattern).finditer(text):
            secret = match.lastindex or 0
            if not is_placeholder(match[secret]):
                yield match.span(secret)
