"""The TLS context that libpq's `ssl*` parameters describe."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from outlast.core.errors import UsageError
from outlast.journal.postgres.url import TLS_ONLY_MODES


def create_tls_context(parameters: Mapping[str, str]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["postgresql"])
    context.check_hostname = parameters["sslmode"] == "verify-full"
    context.minimum_version = _parse_version(parameters.get("ssl_min_protocol_version", "TLSv1.2"))
    if maximum := parameters.get("ssl_max_protocol_version"):
        context.maximum_version = _parse_version(maximum)
    if key_log := parameters.get("sslkeylogfile"):
        with _translate_file_error("sslkeylogfile", key_log):
            context.keylog_filename = key_log
    if parameters["sslmode"] in TLS_ONLY_MODES and _load_root_certificates(context, parameters):
        _load_revocation_lists(context, parameters)
    else:
        context.verify_mode = ssl.CERT_NONE
    certificate = parameters.get("sslcert") or _find_default_file("postgresql.crt")
    if certificate and parameters.get("sslcertmode") != "disable":
        key = parameters.get("sslkey") or _find_default_file("postgresql.key")
        with _translate_file_error("sslcert", f"{certificate} or its sslkey"):
            context.load_cert_chain(certificate, key, lambda: parameters.get("sslpassword", ""))
    return context


def _load_root_certificates(context: ssl.SSLContext, parameters: Mapping[str, str]) -> bool:
    """Return False if the server's certificate is not to be verified."""
    roots = parameters.get("sslrootcert") or _find_default_file("root.crt")
    if roots and roots != "system":
        with _translate_file_error("sslrootcert", roots):
            context.load_verify_locations(roots)
    elif parameters["sslmode"] == "verify-full":
        context.load_default_certs()
    elif parameters["sslmode"] == "verify-ca":
        raise UsageError(
            "The PostgreSQL parameter sslmode=verify-ca needs sslrootcert=FILE. "
            "To trust the system's authorities, use sslmode=verify-full."
        )
    else:
        return False
    return True


def _load_revocation_lists(context: ssl.SSLContext, parameters: Mapping[str, str]) -> None:
    directory = parameters.get("sslcrldir")
    file = parameters.get("sslcrl") or (None if directory else _find_default_file("root.crl"))
    if file or directory:
        with _translate_file_error("sslcrl" if file else "sslcrldir", file or directory):
            context.load_verify_locations(file, directory)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN


def _parse_version(text: str) -> ssl.TLSVersion:
    return ssl.TLSVersion[text.replace(".", "_")]


def _find_default_file(name: str) -> str | None:
    with suppress(RuntimeError):  # the user has no home directory
        if (path := Path.home() / ".postgresql" / name).exists():
            return str(path)
    return None


@contextmanager
def _translate_file_error(parameter: str, path: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Still an OSError: a reconnection waits for a file that is being replaced.
        raise OSError(f"{parameter}={path} is not a readable PEM file: {error}") from None
