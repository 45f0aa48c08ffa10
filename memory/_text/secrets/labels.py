"""Find the names that announce a secret, such as `DB_PW`, "API key" or "Passwort", and say how strongly they do.

The lists of words here are all in lower case.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from afterword._text.secrets.patterns import UNSPACED_SCRIPTS, narrowed, regex


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _phrases(text: str) -> frozenset[str]:
    return frozenset(phrase.strip() for phrase in text.split(","))


# The config files of Redis and LDAP have only a space between these and a password.
DIRECTIVES = _words("requirepass masterauth rootpw bindpw")
# These are labels even at the end of a longer word, such as PGPASSWORD or Datenbankpasswort.
PASSWORD_WORDS = DIRECTIVES | _phrases("""
    password, passwd, passphrase, pass phrase, passcode, seed phrase, recovery phrase, storepass, keypass, sshpass,
    passwort, kennwort, wachtwoord, mot de passe, mot_de_passe, motdepasse, parola d'ordine,
    contraseña, contrasena, clave de acceso, senha, palavra-passe, lösenord, passord, adgangskode, salasana,
    пароль, пароля, паролем, hasło, heslo, jelszó, şifre, mật khẩu, kata sandi, รหัสผ่าน,
    密码, 密碼, 口令, パスワード, 暗証番号, 비밀번호, 패스워드, 비번, 암호,
    κωδικός, كلمة المرور, كلمة السر, סיסמה, पासवर्ड
""")
SECRET_WORDS = _words("secret credential geheimnis segredo segreto секрет 密钥 秘钥 密鑰 金鑰 シークレット")
TOKEN_WORDS = _words("token jeton токен 令牌 トークン 토큰")
KEY_WORDS = _words("key schlüssel clé chave chiave sleutel klucz nyckel ключ キー 키")

# These are labels only as a word of their own, or as one part of a name such as DB_PW or dbPw.
SHORT_PASSWORD_WORDS = ("pw", "pwd", "mdp", "parola")
SHORT_SECRET_WORDS = ("pass", "clave", "creds", "psk")
SHORT_KEY_WORDS = ("auth", "salt", "pat")

# "pass" and "pwd" may also end a name, as in REDISPASS, but these words are not such names.
NOT_PASSWORDS = ("bypass", "compass", "surpass", "trespass", "askpass", "getpass", "lowpass", "highpass", "oldpwd")

# The word before "key" says whether it is a secret.
SECRET_KEY_KINDS = _words("""
    api access private account auth signing encryption license licence master secret subscription shared consumer
    admin
""")
PLAIN_KEY_KINDS = _words("""
    public pub publishable primary foreign unique sort partition row shard index cache idempotency dedup lookup map
    object s3 bucket storage routing message translation project issue query state gpg recv host
""")
PLAIN_TOKEN_KINDS = _words("design color colour theme style css spacing font lexer parser unexpected special stop eos")

# After a label, these say which secret it is: API_KEY_PROD.
VARIANTS = _words("""
    prod production live dev development stage staging test qa local old new current previous primary secondary backup
    admin root db value data base b64 plain plaintext raw str string text confirm confirmation v s o
""")
# After a label, these make it the name of something else: PASSWORD_FILE.
PROPERTIES = _words("""
    id ids name names file filename path dir url uri endpoint host port arn ref env var header field param prefix suffix
    type kind format mode method provider algorithm alg encoding encoder hasher version length len size count min max
    limit usage ttl timeout expiry expires expiration lifetime at policy pattern regex label hint prompt placeholder
    error message input enabled required fingerprint index stdin command helper store rule check
""")
# Before a label, these mean that a name follows, and not the secret: getSecret("billing").
REFERRING_WORDS = _words("get read load fetch find lookup ask prompt require delete remove has existing")

# Objects that code takes a secret from: settings.db_password.
NAMESPACES = _words("self this cls os process env settings config conf cfg args options params req request var data")

# What a schema or a log says of a password. Even in quotes, these are not one.
SCHEMA_WORDS = _words("required optional hidden masked redacted invalid missing undefined text varchar")
# What follows a label in prose, schemas and code, and is not its value.
COMMON_WORDS = SCHEMA_WORDS | _words("""
    a an the this that these it its my your our their and or but not no yes if when with without from for of to in on at
    by as is are was be been has have must should can will may do does use see same any all only also here there below
    above again none null nil true false ok n/a na tbd todo unknown empty blank unset set absent present
    mandatory valid wrong incorrect correct weak strong default auto automatic manual
    random forgotten changed updated expired revoked rotated reset stored saved provided generated configured enabled
    disabled encrypted hashed removed accepted rejected denied failed passed skipped unchanged done
    error failure success timeout mismatch field value input prompt plain plaintext sensitive vault keychain keyring env
    str string int integer number bool boolean bytes object array list dict char secretstr securestring
    return raise break continue pass await async new self yield lambda function func def typeof
    include omit same-origin inherit read write bearer basic read-only write-only
    erforderlich verplicht obligatoire requis obligatoria obligatorio obbligatoria falsch vergessen incorrecta incorreta
""")


class Kind(Enum):
    PASSWORD = auto()  # A person chose it, so it may be any word.
    SECRET = auto()  # "secret" and "API key" mean little else.
    TOKEN = auto()  # Also a word of parsers, themes and language models.
    KEY = auto()  # Mostly the key of a map, so the value itself has to look like a secret.


class Label(NamedTuple):
    """`name` is the whole identifier around `word`, and `before` is what stands before it on its line."""

    kind: Kind
    word: str
    name: str
    before: str
    end: int

    @property
    def start(self) -> int:
        return self.end - len(self.name)


_LONG_WORDS = {
    **dict.fromkeys(PASSWORD_WORDS, Kind.PASSWORD),
    **dict.fromkeys(SECRET_WORDS, Kind.SECRET),
    **dict.fromkeys(TOKEN_WORDS, Kind.TOKEN),
    **dict.fromkeys(KEY_WORDS, Kind.KEY),
}
_WORDS = {
    **_LONG_WORDS,
    **dict.fromkeys(SHORT_PASSWORD_WORDS, Kind.PASSWORD),
    **dict.fromkeys(SHORT_SECRET_WORDS, Kind.SECRET),
    **dict.fromkeys(SHORT_KEY_WORDS, Kind.KEY),
}
_ASCII_WORDS = [word for word in _WORDS if word.isascii()]

_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
_CONTEXT_CHARS = 100
_FOREIGN_LETTER = r"[^\x00-\xbf\u2000-\u27ff]"  # Not a dash, an arrow or a curly quote.
_SUFFIX = r"[A-Za-z0-9]{0,40}+ (?: [_-]{1,2} [A-Za-z0-9]{1,24}+ ){0,4}+"
# In a script with no spaces, the Latin letters after a label are its value, unless another value follows.
_SUFFIX_BEFORE_SIGN = rf"{_SUFFIX} (?= [ ]?[:：=是为為は] )"
_UNSPACED = rf"[{UNSPACED_SCRIPTS}]"
_PART = r"[A-Z]?[a-z]+ | [A-Z]+(?![a-z]) | \d+"


def find_labels(text: str) -> Iterator[Label]:
    """The labels in the order of the text."""
    for start, word in find_label_words(text):
        if label := _label_at(text, start, word):
            yield label


def find_label_words(text: str) -> list[tuple[int, str]]:
    """Each word that may make a label, after its position, in order."""
    # The dotted capital I is the one letter that gets longer in lower case, which would shift every position.
    lowered = text.replace("İ", "I").lower()
    has_plain_letters = text.isascii() or not regex(_FOREIGN_LETTER).search(text)
    words, searched = (_ASCII_WORDS, narrowed(lowered)) if has_plain_letters else (_WORDS, lowered)
    places = []
    for word in filter(searched.__contains__, words):
        start = lowered.find(word)
        while start >= 0:
            places.append((start, word))
            start = lowered.find(word, start + 1)
    return sorted(places)


def name_parts(name: str) -> list[str]:
    """Split an identifier at its marks, capitals and digits: `dbPass_2` has the parts db, Pass and 2."""
    return regex(_PART).findall(name)


def is_label_word(word: str) -> bool:
    return word.lower().removesuffix("s") in _WORDS or word.lower() in _WORDS


def is_property(word: str) -> bool:
    return word in PROPERTIES or word.removesuffix("s") in PROPERTIES


def _label_at(text: str, start: int, word: str) -> Label | None:
    end = start + len(word)
    if word not in _LONG_WORDS and not _is_own_word(text, start, word):
        return None
    line = text[max(start - _CONTEXT_CHARS, 0) : start].rpartition("\n")[2]
    before = line.rstrip(_NAME_CHARACTERS)
    is_unspaced = not word.isascii() and regex(_UNSPACED).match(word)
    ending = regex(_SUFFIX_BEFORE_SIGN if is_unspaced else _SUFFIX).match(text, end)
    suffix = ending[0] if ending else ""
    name = line[len(before) :] + text[start:end] + suffix
    kind = _kind(word, name, line, suffix)
    return Label(kind, word, name, before, end + len(suffix)) if kind else None


def _is_own_word(text: str, start: int, word: str) -> bool:
    end = start + len(word)
    if not _is_edge(text, end):
        return False
    if word in ("pass", "pwd"):
        return not text[max(end - 8, 0) : end].lower().endswith(NOT_PASSWORDS)
    return _is_edge(text, start)


def _is_edge(text: str, position: int) -> bool:
    left, right = text[max(position - 1, 0) : position], text[position : position + 1]
    if not (left + right).isascii():
        return not (left.islower() and right.islower())
    return not (left.isalpha() and right.isalpha()) or (left.islower() and right.isupper())


def _kind(word: str, name: str, line: str, suffix: str) -> Kind | None:
    """The word's own kind, as changed by the words around it. `line` ends where the word starts."""
    kind = _WORDS[word]
    if kind is Kind.KEY:
        leading = line.lower().rstrip(" _-")
        previous = name_parts(line[-16:])[-1:]
        if leading.endswith(tuple(SECRET_KEY_KINDS)) or suffix.lower() == "_api":
            kind = Kind.SECRET
        elif previous and previous[0].lower() in PLAIN_KEY_KINDS:
            return None
    elif word == "pass" and name.isupper() and name != "PASS":
        kind = Kind.PASSWORD

    added = [part.lower() for part in name_parts(suffix) if not part.isdigit()]
    if any(map(is_property, added)):
        return None
    if suffix[:1].islower() and added[0] not in VARIANTS:
        # Only the start of another English word, such as "tokenizer". Other languages inflect their labels.
        return None if word.isascii() else kind
    if added[:1] == ["s"] and word != "credential":
        return Kind.KEY  # A plural is mostly a count or a list.
    if not VARIANTS.issuperset(added):
        return Kind.TOKEN if name.isupper() and kind is not Kind.KEY else Kind.KEY
    return kind
