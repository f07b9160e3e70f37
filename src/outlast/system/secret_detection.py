"""The project's one definition of a secret: which names, values and files hold one. No I/O.

A false positive changes a user's data, and a false negative leaks a credential. So the less a
value looks generated, the more context it needs in order to be redacted: see `Specificity`.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote


class Specificity(Enum):
    """Where an occurrence of a secret's text is taken to be the secret."""

    ANYWHERE = auto()
    """A generated value, which does not occur by coincidence."""
    WHOLE_TOKEN = auto()
    """A short or pronounceable value: not as a part of a word, number, path or address."""
    LABELLED = auto()
    """A number, word or short identifier: only after its variable name or URL user name."""


class Secret(NamedTuple):
    value: str
    specificity: Specificity
    label: str = ""


class _LazyPattern:
    """A regular expression that is compiled on first use, to keep it out of the start-up time."""

    def __init__(self, source: str) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        attribute = vars(self)[name] = getattr(re.compile(self._source), name)
        return attribute


# Names

_NAME_WORD = _LazyPattern(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_STAGE_WORDS = {"prod", "production", "dev", "development", "test", "staging", "live", "old", "new"}
_SECRET_NAME_ENDING = _LazyPattern(
    r"(password|passwd|passphrase|secret|token|credentials?|authorization|cookie|\b(pw|pwd|pat)"
    r"|\b(db|smtp|mail|ftp|admin|root|user)?pass"
    r"|(api|access|secret|private|master|encryption|signing|license|account|app|auth) ?key)$"
)
_SECRET_NAME_WORD = _LazyPattern(
    r"(password|passwd|secret|token|apikey|\b(key|keys|auth|credentials?|signature|sig|salt))\b"
)
# These names denote a secret's metadata, or a key that is not a credential.
_ORDINARY_NAME = _LazyPattern(
    r"(?<!access key )\bid$|\b(name|user|username|email|file|path|dir|url|uri|host|type|arn)$"
    r"|\b(address|prefix|bucket|vault|version|fingerprint)$"
    r"|\b(public|publishable|site|gpg|cache|sort|partition|primary|project|idempotency) key\b"
)

# Values

_MIN_LABELLED_LENGTH = 4
_MIN_TOKEN_LENGTH = 8
_MIN_GENERATED_LENGTH = 12
_DUMMY_VALUE = _LazyPattern(
    r"(?i)none|null|empty|true|false|test|testing|dummy|example|default|secret|password|token|admin"
    r"|root|guest|postgres|mysql|ollama|lm-studio|change[-_]?(me|this)|x+|\*+|<.*>|\$\{.*\}|\$\(.*"
    r"|(?-i:\$[A-Z_]+)|\{\{.*\}\}|(?!.*\d).*(\b|_)(your|required|needed|placeholder)(\b|_).*"
)
_LOCATION = _LazyPattern(
    r"[a-z][a-z0-9+.-]*://.*"  # a URL
    r"|[\w.+-]+@([a-z0-9-]+\.)+[a-z]{2,}"  # an email address
    r"|(~|\.\.?)/.*|/[A-Z]?[a-z0-9._-]{2,}(/.*)?|[A-Za-z]:[\\/].*"  # a path, but not base64
    r"|[a-z0-9_./-]+\.[a-z]{2,5}(:\d+)?"  # a relative path or a host name
    r"|[\w./-]+\.(json|pem|key|crt|txt|ya?ml|toml|csv|pdf|com|org|net|io)"
    r"|(\d{1,3}\.){3}\d{1,3}(:\d+)?"
)
_NUMBER = _LazyPattern(r"[+-]?[\d.,:-]+(T[\d.:+-]+Z?)?")  # a date or a time too
_WORDS = r"(?:[A-Z]?[a-z]{3,}+|[A-Z]{3,}+|[-_. ])*+"
_PRONOUNCEABLE = _LazyPattern(rf"{_WORDS}\d{{0,4}}{_WORDS}")
_IDENTIFIER = _LazyPattern(r"[A-Za-z]{1,11}|(?=.{1,15}$)[a-z]+([-_.][a-z]+)+")
_SENTENCE = _LazyPattern(r"[^\W\d_a-z]\S* \D+")
_LONG_CHUNK = _LazyPattern(r"[A-Za-z0-9]{12,}")
_VENDOR_TOKEN = _LazyPattern(
    r"[\"']?(sk-|[sr]k_(live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|hf_|npm_|pypi-|AKIA|AIza)"
    r"[\w-]{16,200}"
)

# Secrets inside a longer text

_URL_USERINFO = _LazyPattern(
    r"""://([^\s/:'"]{0,256}?)(?::(?!\d+[/?,])((?:(?!://)[^\s'"]){0,256}))?@(?![^\s/'"]*@)"""
)
_WEBHOOK_URL = _LazyPattern(
    r"https://[^\s:]{0,99}(?:hooks\.|/webhooks?/)[^\s:]{0,200}/([\w-]{20,})"
)
_ASSIGNED_NAME = _LazyPattern(
    r"""(?<![\w-])(?P<option>--)?(?P<name>[A-Za-z_][\w-]{0,80})["']?"""
    r"(?(option)[ =]|[ \t]{0,20}(?:=|:(?!//))[ \t]{0,20})"
)
_ASSIGNED_VALUE = _LazyPattern(
    r""""((?:[^"\\\n]|\\.)*+)"|'([^'\n]*+)'|((?:(?:Bearer|Basic|Token) )?[^\s&;'"]+)"""
)
_DOTENV_LINE = _LazyPattern(r"""(?m)^(?:export )?(\w+) ?= ?([^\s'"]\S*)""")
_NETRC_PASSWORD = _LazyPattern(r"(?m)(?:^|login\s+\S{1,99})[ \t]{0,20}password[ \t]+([^\s=:]\S*)")
_PGPASS_PASSWORD = _LazyPattern(r"(?m)^[^\s:#]+:(?:\d+|\*):[^\s:]+:([^\s:]+):(\S+)\r?$")
_PRIVATE_KEY = _LazyPattern(r"PRIVATE KEY(?: BLOCK)?-----((?:[^-]|-(?!-))*+)-----END")
_PRIVATE_KEY_LINE = _LazyPattern(r"(?:(?<=\\n)|(?<![\w+/\\]))[A-Za-z0-9+/=]{20,}")
_AUTH_SCHEME = _LazyPattern(r"(?i)^(bearer|basic|token)\s+")

# Files

_DOTENV_NAME = _LazyPattern(r"[#.]?\.env(rc)?([-_.~#].*)?|.+\.env(\.(local|bak|old|orig)|~)?")
_TEMPLATE_NAME = _LazyPattern(r"(^|[-_.])(example|sample|template|tmpl|dist|schema)([-_.]|$)")
_SOURCE_NAME = _LazyPattern(r".*\.([cm]?[jt]sx?|py|go|rs|rb|md)")
_KEY_STORE_NAME = _LazyPattern(
    r"id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$)([-_.].*)?|.+\.(p12|pfx)"
    r"|\.(dev\.vars|pgpass|git-credentials|vault-token)|[._]netrc"
)
_BACKUP_SUFFIX = r"(~|\.(bak|backup|old|orig))?"
_SECRETS_NAME = _LazyPattern(
    r"(.+\.key|\.?(credentials|secrets)|(.*[-_.])?(credentials|secrets)\.(json|toml|ya?ml|ini|csv))"
    + _BACKUP_SUFFIX
)
_CONFIGURATION_NAME = _LazyPattern(
    r"(\.(npmrc|yarnrc\.yml|pypirc|my\.cnf|s3cfg|dockercfg|flaskenv)"
    r"|.+\.(pem|tfvars|tfstate)|kubeconfig|(auth|token)\.json"
    r"|(.*[-_.])?(credentials|secrets?|service[-_]?account(key)?|adminsdk)([-_.].*)?"
    r"\.(json|toml|ya?ml|ini|csv))" + _BACKUP_SUFFIX
)
_CREDENTIAL_DIRECTORIES = {".aws", ".docker", ".kube", ".ssh"}


@lru_cache(maxsize=4096)
def _classify_name(name: str) -> bool | None:
    """Return True if `name` denotes a secret, False if not, and None if the value decides."""
    words = [word.lower() for word in _NAME_WORD.findall(name)]
    phrase = " ".join(word for word in words if word not in _STAGE_WORDS)
    if _SECRET_NAME_ENDING.search(phrase):
        return True
    if _SECRET_NAME_WORD.search(phrase) and not _ORDINARY_NAME.search(phrase):
        return None
    return False


def may_name_secret(name: str) -> bool:
    """Return True if a variable, header or parameter called `name` may hold a secret."""
    return _classify_name(name) is not False


def is_secret_variable(name: str, value: str) -> bool:
    """Return True if the whole of `value` is a credential, not a setting that contains one."""
    name_verdict = _classify_name(name)
    if name_verdict is None:
        return _is_random(value) or bool(_AUTH_SCHEME.match(value))
    return name_verdict or (_is_generated(value) and bool(_VENDOR_TOKEN.fullmatch(value)))


def _is_random(value: str) -> bool:
    """Return True if `value` is generated and contains a long generated alphanumeric chunk.

    `_is_generated` alone also accepts a name such as `eu-west-1/logs`.
    """
    return _is_generated(value) and any(map(_is_generated, _LONG_CHUNK.findall(value)))


def _is_generated(value: str) -> bool:
    if len(value) < _MIN_GENERATED_LENGTH or " " in value or _IDENTIFIER.fullmatch(value):
        return False
    return not any(pattern.fullmatch(value) for pattern in (_PRONOUNCEABLE, _NUMBER, _LOCATION))


def classify_credential(value: str, label: str = "") -> Iterator[Secret]:
    """Yield the secret in `value`, which is known to be used as a credential.

    A dummy value such as `none`, a URL or a path yields nothing.
    """
    value = _AUTH_SCHEME.sub("", value.strip())
    is_structured = "\n" in value or "PRIVATE KEY" in value or value.startswith('{"')
    if is_structured or any(p.fullmatch(value) for p in (_DUMMY_VALUE, _LOCATION, _SENTENCE)):
        return
    is_word = _IDENTIFIER.fullmatch(value) or (value.isalpha() and not value.isascii())
    if _is_generated(value):
        yield Secret(value, Specificity.ANYWHERE)
    elif len(value) >= _MIN_TOKEN_LENGTH and not is_word and not _NUMBER.fullmatch(value):
        yield Secret(value, Specificity.WHOLE_TOKEN)
    elif len(value) >= _MIN_LABELLED_LENGTH and label and label != value:
        yield Secret(value, Specificity.LABELLED, label)


@lru_cache(maxsize=4096)
def find_secrets_in_variable(name: str, value: str) -> frozenset[Secret]:
    """Return the secrets in an environment variable or a header."""
    return frozenset((*_find_in_assignment(name, value), *find_secrets_in_text(value)))


def _find_in_assignment(name: str, value: str) -> Iterator[Secret]:
    if is_secret_variable(name, value.strip()):
        yield from classify_credential(value, name)


def find_secrets_in_text(text: str) -> Iterator[Secret]:
    """Yield the secrets in a URL, a connection string, a command line or JSON."""
    if "://" in text:
        yield from _find_in_urls(text)
    offset = 0
    while name_match := _ASSIGNED_NAME.search(text, offset):
        name = name_match["name"]
        offset = name_match.end()
        is_candidate = may_name_secret(name) or _VENDOR_TOKEN.match(text, offset)
        if is_candidate and (value_match := _ASSIGNED_VALUE.match(text, offset)):
            offset = value_match.end()
            yield from _find_in_assignment(name, "".join(value_match.groups("")))
    if "PRIVATE KEY" in text:
        for body in _PRIVATE_KEY.findall(text):
            for line in _PRIVATE_KEY_LINE.findall(body):
                yield Secret(line, Specificity.ANYWHERE)


def _find_in_urls(text: str) -> Iterator[Secret]:
    for user_name, password in _URL_USERINFO.findall(text):
        for form in (password, unquote(password)):
            yield from classify_credential(form, user_name or "://")
        if _is_generated(user_name) and (not password or _VENDOR_TOKEN.fullmatch(user_name)):
            yield Secret(user_name, Specificity.ANYWHERE)
    for token in _WEBHOOK_URL.findall(text):
        yield from classify_credential(token)


def find_secrets_in_file(content: str) -> Iterator[Secret]:
    """Yield the secrets in the content of a credential file."""
    yield from find_secrets_in_text(content)
    # In a `.env` file, `&` and `;` do not end a value.
    for name, value in _DOTENV_LINE.findall(content):
        yield from _find_in_assignment(name, value)
    for user_name, password in _PGPASS_PASSWORD.findall(content):
        yield from classify_credential(password, user_name)
    for password in _NETRC_PASSWORD.findall(content):
        yield from classify_credential(password)


class CredentialFileKind(Enum):
    KEY_STORE = auto()
    """Always secret."""
    DOTENV = auto()
    """Secret unless it is known to be public, since any variable in it may be a credential."""
    SECRETS = auto()
    """Like DOTENV, in another format."""
    CONFIGURATION = auto()
    """Secret if `find_secrets_in_file` finds something in it."""


def classify_file_name(path: str) -> CredentialFileKind | None:
    """Return the kind of credential file that `path` names, or None for any other file."""
    directory, _, name = path.lower().replace("\\", "/").rpartition("/")
    if _KEY_STORE_NAME.fullmatch(name):
        kind = CredentialFileKind.KEY_STORE
    elif _DOTENV_NAME.fullmatch(name) and not _SOURCE_NAME.fullmatch(name):
        kind = CredentialFileKind.DOTENV
    elif _SECRETS_NAME.fullmatch(name):
        kind = CredentialFileKind.SECRETS
    elif (
        _CONFIGURATION_NAME.fullmatch(name)
        or directory.rpartition("/")[2] in _CREDENTIAL_DIRECTORIES
    ):
        kind = CredentialFileKind.CONFIGURATION
    else:
        return None
    return None if _TEMPLATE_NAME.search(name) else kind
