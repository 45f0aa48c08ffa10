"""Secrets that are known by their place in a URL, a header, a command, a statement or a call."""

from collections.abc import Iterator

from afterword._text.secrets.patterns import GAP, Span, regex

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
_URL_PARAMETER = r"""(?i) [?&] (?:key|sig|signature|auth|x-amz-(?:signature|credential)) = ([^\s&\#"'<>]{8,})"""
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
_SIGNING_CALL = rf"""(?i)
    (?: jwt\.(?:sign|verify|encode|decode) | createHmac ) \(
    (?: \{{ [^{{}}\n]{{0,200}}+ \}} | [^,(){{\n]{{1,64}}+ ) ,[ ]? {_QUOTED}
"""
_LOGIN_PAIR = rf"""
    (?i: \b (?: (?:log|sign) [ ]? in | account ) (?: [ ](?:with|as|using|is) | : ) )
    [ ] [a-z][\w.@-]{{1,64}}+ [ ]/[ ]
    {_LIKE_A_PASSWORD} ([^\s"'`,]{{6,}})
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
    (("@tcp(", "@unix("), _GO_DATA_SOURCE),
    (("jdbc:oracle", "sqlplus"), _ORACLE_LOGIN),
    ((":543", ":643"), _PGPASS_LINE),
    (("machine", "default"), _NETRC_ENTRY),
    ((", pass",), _SECOND_OF_PAIR),
    (("authorization",), _AUTHORIZATION),
    (("bearer",), _BEARER),
    (("pin",), _PIN),
    (("vault login",), r"vault[ ]login[ ] (?=\S{0,64}\d) ([\w.]{16,})"),
    (("cookie",), _COOKIE_HEADER),
    (("rabbitmqctl",), rf"rabbitmqctl [ ] (?:add_user|change_password) [ ] \S{{1,64}}+ [ ] {_ARGUMENT}"),
    (("sudo -s", "chpasswd", "--password-stdin", "--with-token"), _PIPED_PASSWORD),
    (("identified",), _SQL_USER),
    (("auth", "credential", "login(", "getconnection("), _LOGIN_CALL),
    (("jwt.", "createhmac"), _SIGNING_CALL),
    (("login", "log in", "sign in", "account"), _LOGIN_PAIR),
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


def find(text: str) -> Iterator[Span]:
    lowered = text.lower()
    has_flag = " -" in text or "--" in text or "\n-" in text
    rules = _RULES + _FLAG_RULES if has_flag else _RULES
    for pattern in {pattern for hints, pattern in rules for hint in hints if hint in lowered}:
        for match in regex(pattern).finditer(text):
            from afterword._text.secrets.values import is_placeholder  # Few hooks get here.

            secret = match.lastindex or 0
            if not is_placeholder(match[secret]):
                yield match.span(secret)
