"""The broker's DNS-over-TCP server, which replaces the name servers that commands cannot reach."""

import socket
import struct
import threading
from contextlib import suppress
from functools import cache
from socketserver import StreamRequestHandler, ThreadingTCPServer

_FAMILIES = {1: socket.AF_INET, 28: socket.AF_INET6}  # the records A and AAAA
_RESPONSE_FLAGS = 0x8180
_SERVER_FAILURE = 2
_NAME_ERROR = 3


def resolve_addresses(name: str) -> list[str]:
    address_infos = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]).partition("%")[0] for entry in address_infos))


def build_response(query: bytes) -> bytes:
    labels = []
    offset = 12
    while size := query[offset]:
        labels.append(query[offset + 1 : offset + 1 + size].decode("ascii"))
        offset += 1 + size
    record_type = int.from_bytes(query[offset + 1 : offset + 3])
    response_code = 0
    records = []
    try:
        for address in resolve_addresses(".".join(labels)) if record_type in _FAMILIES else ():
            # `inet_pton` fails for an address of the other family.
            with suppress(OSError):
                data = socket.inet_pton(_FAMILIES[record_type], address)
                records.append(struct.pack("!HHHIH", 0xC00C, record_type, 1, 30, len(data)) + data)
    except socket.gaierror as error:
        response_code = _SERVER_FAILURE if error.errno == socket.EAI_AGAIN else _NAME_ERROR
    header = query[:2] + struct.pack("!5H", _RESPONSE_FLAGS | response_code, 1, len(records), 0, 0)
    return header + query[12 : offset + 5] + b"".join(records)


class _QueryHandler(StreamRequestHandler):
    def handle(self) -> None:
        with suppress(OSError, ValueError, IndexError):
            while size := int.from_bytes(self.rfile.read(2)):
                reply = build_response(self.rfile.read(size))
                self.wfile.write(len(reply).to_bytes(2) + reply)


@cache
def get_server_port() -> int:
    """Start the server on loopback at the first call, and return its port."""
    server = ThreadingTCPServer(("127.0.0.1", 0), _QueryHandler)
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
    return server.server_address[1]
