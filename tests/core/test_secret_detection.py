"""Secret detection and redaction. Every credential in this file is fictitious."""

import json
from urllib.parse import quote

import pytest

from outlast.system import redaction
from outlast.system.secret_detection import (
    CredentialFileKind,
    classify_file_name,
    find_secrets_in_file,
)

SECRET_NAMES = """
    GITHUB_TOKEN GH_PAT AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_ACCESS_KEY_ID PGPASSWORD
    STRIPE_SECRET_KEY SECRET_KEY_BASE DB_PASS MYSQL_PWD JWT_SECRET OAUTH_CLIENT_SECRET SERPAPI_KEY
    OPENAI_API_KEY_2 API_KEY_PROD npm_config__authToken clientSecret X-Api-Key Authorization
    SUPABASE_SERVICE_ROLE_KEY GPG_PASSPHRASE DB_PW DBPASS"""
GENERATED = "Zq81LmXw03RtPv57Hk"
PEM_LINE = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7"
PEM = f"-----BEGIN PRIVATE KEY-----\n{PEM_LINE}\n-----END PRIVATE KEY-----\n"


@pytest.fixture(autouse=True)
def clear_registered_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", frozenset())


def redact_with(name, value, text):
    redaction.register_variables([(name, value)])
    return redaction.redact_secrets(text)


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_secret_variable_is_redacted(name):
    assert redact_with(name, GENERATED, f"/bot{GENERATED}/send") == "/bot[masked]/send"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("DATABASE_URL", f"postgresql://app:{GENERATED}@db.example.com/app", GENERATED),
        ("DATABASE_URL", "postgresql://app:swordfish@db.example.com/app", "swordfish"),
        ("DATABASE_URL", "mysql://app:20270109@db/app", "20270109"),
        ("MAIL_URL", f"smtp://me@example.com:{GENERATED}@mail.example.com", GENERATED),
        ("DATABASE_URL", f"postgresql://app:a/b@{GENERATED}@db/app", f"a/b@{GENERATED}"),
        ("SIGNING_KEY", *[f"/{GENERATED}"] * 2),
        ("REDIS_URL", "redis://:hunter2027@cache:6379/0", "hunter2027"),
        ("REDIS_URL", "redis://:swordfish@cache:6379/0", "swordfish"),
        ("BROKER", "amqp://app:p%40ss%2Fw0rd@queue/", "p%40ss%2Fw0rd"),
        ("SENTRY_DSN", f"https://{GENERATED}@errors.example.com/7", GENERATED),
        ("STORAGE", f"AccountName=shop;AccountKey={GENERATED}==;", f"{GENERATED}=="),
        ("JDBC", f"jdbc:postgresql://db/app?user=app&password={GENERATED}&ssl=true", GENERATED),
        ("ALERTS", f"https://hooks.example.com/services/T1/B2/{GENERATED}xy", f"{GENERATED}xy"),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"authorization=Bearer {GENERATED}", GENERATED),
        ("AWS_SECRET_ACCESS_KEY", *["/" + "wJalrXUtnFEMI/K7MDENG+bPxRfiCYz1234abcd"] * 2),
        ("STRIPE", *[f"sk_live_{GENERATED}"] * 2),
        ("SIGNER", PEM, PEM_LINE),
        ("GOOGLE_CREDENTIALS", json.dumps({"project_id": "shop", "private_key": PEM}), PEM_LINE),
    ],
)
def test_only_the_secret_part_of_a_value_is_redacted(name, value, secret):
    assert redact_with(name, value, value) == value.replace(secret, "[masked]")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("GIT_AUTHOR_EMAIL", "someone@example.com"),
        ("AUTH_TOKEN", "someone@example.com"),
        ("KEYCLOAK_URL", "http://localhost:8080"),
        ("OAUTH_TOKEN_URL", "https://login.example.com/oauth2/token"),
        ("KEYCLOAK_REALM", "customers2027"),
        ("AUTH_PROVIDER", "google-oauth2"),
        ("AUTH_CLIENT_ID", GENERATED),
        ("STRIPE_PUBLISHABLE_KEY", f"pk_live_{GENERATED}"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/srv/keys/Shop-41fa7c.json"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "keys/Shop-41fa7c.json"),
        ("SSH_AUTH_SOCK", "/run/user/1000/keyring/ssh"),
        ("PWD", "/srv/Shop2027/a1b2c3"),
        ("MAX_TOKENS", "100000000"),
        ("TOKEN_EXPIRY", "2027-01-09T10:00:00Z"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("CACHE_KEY", "user:42:profile:v7"),
        ("AUTH_REGION", "ap-southeast-2"),
        ("S3_KEY", "uploads/2026/q1/"),
        ("TOKEN_CONTRACT_ADDRESS", "0x5aAeb6053F3E94C9b9A09f33669435E7Ef1BeAed"),
        ("FORGOT_PASSWORD", "Forgot password?"),
        ("AUTH_DOMAIN", "Login7.Example.com"),
        ("REPORT_KEY", "3f2b8c1e-9d4a-4c6b-8e2f-1a7d5c9b0e34/Report.pdf"),
        ("POSTGRES_PASSWORD", "postgres"),
        ("DATABASE_URL", "postgresql://app:app@localhost/app"),
        ("REMOTE", "ssh://git@example.com:2222/shop.git"),
    ],
)
def test_an_ordinary_value_is_never_changed(name, value):
    text = f"{value} and {name}={value}"
    assert redact_with(name, value, text) == text


def test_a_short_secret_is_redacted_only_as_a_whole_token():
    redaction.register_variables([("SHOP_API_KEY", "shop2027"), ("MEILI_API_KEY", "12345678")])
    redaction.register_variables([("POSTGRES_PASSWORD", "shop_app")])
    ordinary_text = (
        "/srv/shop2027 shop2027/app.py shop2027@example.com shop2027.example.com workshop2027 "
        "C:\\shop2027 GB29NWBK60161312345678 12345678 MEILI_API_KEY=123456789 import shop_app"
    )
    assert redaction.redact_secrets(ordinary_text) == ordinary_text
    assert redaction.redact_secrets("Bad key shop2027.") == "Bad key [masked]."
    assert (
        redaction.redact_secrets('{"MEILI_API_KEY": "12345678"}') == '{"MEILI_API_KEY": "[masked]"}'
    )


def test_escaped_and_overlapping_secrets_are_redacted():
    password = 'p"ä/ss+9Zq81Lm'
    redaction.register_credentials(password, GENERATED, GENERATED[6:] + "a1B2")
    assert (
        redaction.redact_secrets(f"{json.dumps(password)} {quote(password, safe='')}")
        == '"[masked]" [masked]'
    )
    assert redaction.redact_secrets(f"<{GENERATED}a1B2>") == "<[masked]>"


@pytest.mark.parametrize(
    "content",
    [
        f"//registry.example.com/:_authToken={GENERATED}\n",
        f"machine example.com login app password {GENERATED}\n",
        f"machine example.com\n  login app\n  password {GENERATED}\n",
        f"db.example.com:5432:shop:app:{GENERATED}\n",
        f"[pypi]\nusername = __token__\npassword = {GENERATED}\n",
        f"export API_TOKEN='{GENERATED}' # staging\r\n",
        f"database:\n  password: {GENERATED}\n",
        f'{{"client_id":"7","client_secret":"{GENERATED}"}}',
        f"https://app:{GENERATED}@git.example.com\n",
    ],
)
def test_the_secret_in_a_credential_file_is_found(content):
    redaction.register_secrets(find_secrets_in_file(content))
    assert redaction.redact_secrets(content) == content.replace(GENERATED, "[masked]")


def test_an_unquoted_dotenv_value_is_redacted_whole():
    redaction.register_secrets(find_secrets_in_file("SECRET_KEY=a1&Zq81;LmXw03 # generated\n"))
    assert redaction.redact_secrets("<a1&Zq81;LmXw03>") == "<[masked]>"


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (".env .ENV .env.local .envrc prod.env .env~ .env-staging #.env#", "DOTENV"),
        (".netrc .pgpass id_rsa_work client.p12 .vault-token", "KEY_STORE"),
        (".streamlit/secrets.toml credentials credentials.csv jwt.key .secrets", "SECRETS"),
        (".npmrc .pypirc tls.pem client_secret_7.json .docker/config.json", "CONFIGURATION"),
        (".env.example example.env .env.local.sample env.py .env.d.ts id_rsa.pub", None),
    ],
)
def test_credential_files_are_classified_by_name(names, kind):
    for name in names.split():
        assert classify_file_name(name) is (kind and CredentialFileKind[kind]), name
