"""The words that redaction knows. All are in lower case."""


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
