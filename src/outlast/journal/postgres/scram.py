"""SCRAM-SHA-256 (RFC 5802, 7677) with optional `tls-server-end-point` binding (RFC 5929)."""

import hashlib
import hmac
import secrets
import stringprep
import unicodedata
from base64 import b64decode, b64encode

_RSA = bytes.fromhex("2a864886f70d0101")
_ECDSA = bytes.fromhex("2a8648ce3d0403")
_SHA2 = bytes.fromhex("6086480165030402")  # RSA-PSS names its hash among its parameters
_HASH_BY_OID = {
    _RSA + b"\x0e": "sha224",
    _RSA + b"\x0c": "sha384",
    _RSA + b"\x0d": "sha512",
    _ECDSA + b"\x01": "sha224",
    _ECDSA + b"\x03": "sha384",
    _ECDSA + b"\x04": "sha512",
    _SHA2 + b"\x04": "sha224",
    _SHA2 + b"\x02": "sha384",
    _SHA2 + b"\x03": "sha512",
}
_PROHIBITED_TABLES = (
    *(stringprep.in_table_a1, stringprep.in_table_c21_c22, stringprep.in_table_c3),
    *(stringprep.in_table_c4, stringprep.in_table_c5, stringprep.in_table_c6),
    *(stringprep.in_table_c7, stringprep.in_table_c8, stringprep.in_table_c9),
)


class ScramExchange:
    """The client's side. A malformed or forged server message raises ValueError or KeyError."""

    def __init__(self, password: str, certificate: bytes | None) -> None:
        """`certificate` is the server's, in DER, if the exchange is to be bound to it."""
        self.mechanism = b"SCRAM-SHA-256-PLUS" if certificate else b"SCRAM-SHA-256"
        self.is_server_verified = False
        self._password = _prepare_password(password).encode()
        self._header = b"p=tls-server-end-point,," if certificate else b"n,,"
        self._binding = _hash_certificate(certificate) if certificate else b""
        self._nonce = b64encode(secrets.token_bytes(18))
        self._expected_final_message: bytes | None = None

    def build_first_message(self) -> bytes:
        return self._header + b"n=,r=" + self._nonce  # the startup packet has named the user

    def build_final_message(self, challenge: bytes) -> bytes:
        fields = {field[:1]: field[2:] for field in challenge.split(b",")}
        if not fields[b"r"].startswith(self._nonce):
            raise ValueError("the nonce does not match")
        key = hashlib.pbkdf2_hmac(
            "sha256", self._password, b64decode(fields[b"s"]), int(fields[b"i"])
        )
        reply = b"c=%b,r=%b" % (b64encode(self._header + self._binding), fields[b"r"])
        transcript = b"n=,r=%b,%b,%b" % (self._nonce, challenge, reply)
        client_key = _sign(key, b"Client Key")
        signature = _sign(hashlib.sha256(client_key).digest(), transcript)
        proof = bytes(left ^ right for left, right in zip(client_key, signature, strict=True))
        server_signature = _sign(_sign(key, b"Server Key"), transcript)
        self._expected_final_message = b"v=" + b64encode(server_signature)
        return reply + b",p=" + b64encode(proof)

    def verify_server(self, final_message: bytes) -> None:
        expected = self._expected_final_message
        if not expected or not hmac.compare_digest(final_message, expected):
            raise ValueError("the server's signature does not match")
        self.is_server_verified = True


def _sign(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")


def _prepare_password(password: str) -> str:
    """SASLprep (RFC 4013). PostgreSQL uses a password that it prohibits unchanged."""
    mapped = "".join(
        " " if stringprep.in_table_c12(character) else character
        for character in password
        if stringprep.in_table_c12(character) or not stringprep.in_table_b1(character)
    )
    if not mapped or any(table(character) for character in mapped for table in _PROHIBITED_TABLES):
        return password
    if any(map(stringprep.in_table_d1, mapped)) and (
        any(map(stringprep.in_table_d2, mapped))
        or not (stringprep.in_table_d1(mapped[0]) and stringprep.in_table_d1(mapped[-1]))
    ):
        return password
    return unicodedata.normalize("NFKC", mapped)


def _hash_certificate(certificate: bytes) -> bytes:
    """Hash with the algorithm of the certificate's signature, or SHA-256 for a weaker one."""
    content, _ = _split_der(certificate)
    _, after_signed_part = _split_der(content)
    algorithm, _ = _split_der(after_signed_part)
    name = next((name for oid, name in _HASH_BY_OID.items() if oid in algorithm), "sha256")
    return hashlib.new(name, certificate).digest()


def _split_der(data: bytes) -> tuple[bytes, bytes]:
    """Return the content of the first DER element, and the bytes after that element."""
    start = 2
    length = data[1]
    if length & 0x80:
        start += length & 0x7F
        length = int.from_bytes(data[2:start])
    return data[start : start + length], data[start + length :]
