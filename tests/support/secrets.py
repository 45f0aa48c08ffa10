"""Made-up secrets of every kind that redaction knows, assembled here so that no scanner takes them for real."""

_BODY = "Zq7Xk2Lm9Pw4Rt6Yv8Bn3Cd5Fg1Hj0SaWe2Ui4Op6"
_PREFIXES = (
    "ghp_ gho_ github_pat_ glpat- sk- sk-ant-api03- sk-proj- sk_live_ whsec_ xoxb- AIza ya29. npm_ hf_ gsk_ xai- hvs."
)

# The text that holds each secret, and the part of it that must never be seen again.
SECRETS = [
    *((prefix + _BODY, _BODY) for prefix in _PREFIXES.split()),
    ("AKIA" + "Q7XK2LM9PW4RT6YV", "Q7XK2LM9PW4RT6YV"),
    (f"SG.{_BODY[:22]}.{_BODY}", _BODY),
    (f"123456789:AA{_BODY}", _BODY),
    (f"eyJ{_BODY}.eyJ{_BODY}.{_BODY}", _BODY),
    (f"https://hooks.slack.com/services/T01/B01/{_BODY}", _BODY),
    (f"-----BEGIN RSA {'PRIVATE'} KEY-----\n{_BODY}\n-----END RSA PRIVATE KEY-----", _BODY),
    ("postgres://admin:tiger@lily9@db.internal/app", "lily9"),
    ("redis://:swordfishpie@cache:6379", "swordfishpie"),
    (f"https://{_BODY}@git.example.com/a.git", _BODY),
    (f"https://example.com/x?page=2&access_token={_BODY}", _BODY),
    (f"https://example.com/x?sig={_BODY}", _BODY),
    (f"Authorization: Bearer {_BODY}", _BODY),
    ('"authorization": "Basic dXNlcjpvcGVuc2VzYW1l"', "dXNlcjpvcGVuc2VzYW1l"),
    (f"X-Api-Key: {_BODY}", _BODY),
    (f"Cookie: sid={_BODY}; theme=dark", _BODY),
    ("PGPASSWORD=marmalade psql", "marmalade"),
    ('{"password": "correct horse battery"}', "horse battery"),
    ("db_password: hunter2hunter", "hunter2hunter"),
    ("password: butterscotch", "butterscotch"),
    ("the password for staging is Tr0ub4dor&3", "Tr0ub4dor"),
    (f"aws_secret_access_key = {_BODY}/x+", _BODY),
    ("client_secret='gooseberry-fool'", "gooseberry"),
    ("curl -u admin:rhubarb77 https://example.com", "rhubarb77"),
    ("mysql -uroot -pquince55 app", "quince55"),
    ("deploy --password damson88", "damson88"),
    ("<private>my diagnosis <private>is</private> lumbago</private>", "lumbago"),
]
