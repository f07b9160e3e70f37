"""libpq's connection parameters, against a PostgreSQL server with TLS and SCRAM."""

import asyncio
import shutil
import socket
import ssl
import subprocess
from contextlib import asynccontextmanager
from urllib.parse import quote

import pytest

from outlast import Agent, AsyncRuntime, JournalError, UsageError
from outlast.journal.postgres.connection import Database
from outlast.testing import ScriptedModel
from tests.cluster.support import async_wait_until
from tests.support.environment import require_executable
from tests.support.services import (
    PASSWORD,
    PgBouncer,
    Postgres,
    find_free_port,
    find_server_executable,
)

pytestmark = pytest.mark.xdist_group("cluster")

UNUSUAL_PASSWORD = "p\u00a0a\u00adss\u2168+?#[word]"  # SASLprep changes three of these
HBA = """local all all trust
hostssl all certified samenet cert
hostnossl all plain_only samenet trust
hostssl all plain_only samenet reject
hostssl all tls_only samenet trust
hostnossl all tls_only samenet reject
host all trusted samenet trust
host all cleartext samenet password
host all all samenet scram-sha-256
"""


def create_certificate(directory, name, subject, *options):
    command = f"req -x509 -days 2 -nodes -keyout {name}.key -out {name}.crt -subj /CN={subject}"
    options += ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256")
    arguments = [require_executable("openssl"), *command.split(), *options]
    subprocess.run(arguments, cwd=directory, check=True, capture_output=True)
    shutil.chown(directory / f"{name}.key", directory.owner())


class TlsPostgres(Postgres):
    def __init__(self, *certificate_options):
        super().__init__()
        create_certificate(self.directory, "ca", "ca")
        create_certificate(self.directory, "other", "other")
        signed = "-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"
        create_certificate(self.directory, "client", "certified", *signed)
        create_certificate(self.directory, "server", "localhost", *signed, *certificate_options)
        (self.directory / "hba").write_text(HBA)
        files = {"hba": "hba", "ssl_cert": "server.crt", "ssl_key": "server.key"}
        self.settings += [f"{name}_file={self.directory / file}" for name, file in files.items()]
        self.settings += ["ssl=on", f"ssl_ca_file={self.directory / 'ca.crt'}"]
        self.settings += [f"unix_socket_directories={self.directory}"]

    def build_url(self, query="", login=f"outlast:{PASSWORD}", host="localhost"):
        query = query.format(directory=self.directory, port=self.port, owner=self.directory.owner())
        return f"postgresql://{login}@{host}:{self.port}/postgres?{query}"


@pytest.fixture(scope="module")
def server():
    with TlsPostgres() as server:
        for user in ("certified", "plain_only", "tls_only", "trusted", "cleartext"):
            server.sql(f"CREATE USER {user} PASSWORD '{PASSWORD}'")
        server.sql(f"CREATE USER unusual PASSWORD '{UNUSUAL_PASSWORD}'")
        yield server


@pytest.fixture(autouse=True)
def empty_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


async def fetch_value(url, sql="SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"):
    database = Database(url)
    try:
        connection = await database.connect()
    except OSError as error:
        raise database.translate_error(error) from None
    try:
        return await connection.fetchval(sql)
    finally:
        await connection.close()


def is_accepted_by_psql(url):
    command = [find_server_executable("psql"), "-Xwc", "SELECT 1", url]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize(
    ("query", "user", "uses_tls"),
    [
        ("", "outlast", True),
        ("sslmode=disable", "outlast", False),
        ("sslmode=allow", "outlast", False),
        ("sslmode=allow", "tls_only", True),
        ("sslmode=prefer", "plain_only", False),
        ("sslmode=require&channel_binding=require", "outlast", True),
        ("channel_binding=require&connect_timeout=15", "outlast", True),
        ("channel_binding=prefer&connect_timeout=0&sslmode=disable", "outlast", False),
        ("ssl=true&sslcompression=0&sslsni=0&gssencmode=disable", "outlast", True),
        ("sslmode=verify-ca&sslrootcert={directory}/ca.crt&host=127.0.0.1", "outlast", True),
        ("sslmode=verify-full&sslrootcert={directory}/ca.crt&hostaddr=127.0.0.1", "outlast", True),
        ("sslcert={directory}/client.crt&sslkey={directory}/client.key", "certified", True),
        ("keepalives=1&keepalives_idle=30&keepalives_count=3&tcp_user_timeout=9", "outlast", True),
        ("client_encoding=LATIN1&fallback_application_name=a&options=&", "outlast", True),
        ("host=127.0.0.1,localhost&port=1,{port}&target_session_attrs=read-write", "outlast", True),
        ("host={directory}&requirepeer={owner}&sslmode=require", "outlast", False),
    ],
)
async def test_urls_that_psql_accepts_connect(server, query, user, uses_tls):
    url = server.build_url(
        query.replace("port=1,", f"port={find_free_port()},"), f"{user}:{PASSWORD}"
    )
    assert await fetch_value(url) is uses_tls
    assert user == "certified" or is_accepted_by_psql(url)  # it checks the key file's owner


@pytest.mark.parametrize(
    ("query", "user", "message"),
    [
        ("channel_binding=require", "trusted", "method is none, which channel_binding=require"),
        ("channel_binding=require", "cleartext", "method is password"),
        ("channel_binding=require&sslmode=disable", "outlast", "needs TLS"),
        ("require_auth=scram-sha-256", "cleartext", "require_auth=scram-sha-256 refuses"),
        ("require_auth=!none,!md5", "trusted", "method is none"),
        ("require_auth=md5,!none", "outlast", "either all or none"),
        ("sslmode=verify-full", "outlast", "verify failed.*set sslrootcert"),
        ("sslrootcert=system", "outlast", "verify failed"),
        ("sslrootcert=system&sslmode=require", "outlast", "needs sslmode=verify-full"),
        ("sslmode=verify-ca", "outlast", "needs sslrootcert=FILE"),
        ("sslmode=require&sslrootcert={directory}/other.crt", "outlast", "verify failed"),
        ("sslmode=verify-full&sslrootcert={directory}/ca.crt&host=127.0.0.1", "outlast", "match"),
        ("sslmode=verify-full&sslrootcert=missing", "outlast", "missing is not a readable PEM"),
        ("sslmode=verify-ca&sslrootcert={directory}/ca.crt&sslcrldir=.", "outlast", "CRL"),
        ("gssencmode=require", "outlast", "'require' is not supported"),
        ("host={directory}&requirepeer=someone", "outlast", "requirepeer=someone"),
        ("connect_timeout=soon", "outlast", "must be an integer"),
        ("sslmod=require", "outlast", '"sslmod".*remove that parameter'),
    ],
)
async def test_security_settings_are_enforced(server, query, user, message):
    url = server.build_url(query, f"{user}:{PASSWORD}")
    with pytest.raises((JournalError, UsageError), match=message):
        await AsyncRuntime(url).list()
    assert "=system" in query or not is_accepted_by_psql(url)  # psql 15 takes it for a file


@pytest.mark.parametrize(
    "query",
    [
        "sslrootcert=system",
        "sslmode=verify-full",
        "sslmode=require&channel_binding=require&connect_timeout=10",
        "pgbouncer=true&connection_limit=1",
        "require_auth=scram-sha-256&load_balance_hosts=random&sslcertmode=disable",
    ],
)
async def test_an_agent_runs_on_a_managed_database_url(server, query, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(server.directory / "ca.crt"))
    async with AsyncRuntime(server.build_url(query)) as runtime:
        result = await runtime.run(Agent("agent", ScriptedModel("x" * 200_000)), "go")
        assert (await (await runtime.get(result.id)).result()).output == "x" * 200_000


async def test_client_parameters_do_not_reach_pgbouncer(postgres, postgres_url):
    with PgBouncer(postgres, "session") as bouncer:
        url = f"{bouncer.url(postgres_url)}?pgbouncer=true&connect_timeout=5"
        async with AsyncRuntime(url) as runtime:
            assert (await runtime.run(Agent("agent", ScriptedModel("done")), "go")).output == "done"


@pytest.mark.parametrize("query", ["sslmode=require", "channel_binding=require"])
async def test_a_server_without_tls_is_rejected(postgres_url, query):
    with pytest.raises(JournalError, match=query):
        await fetch_value(f"{postgres_url}?{query}")


@pytest.mark.exhaustive
@pytest.mark.parametrize("digest", ["-sha384", "-sha512"])
async def test_channel_binding_hashes_as_the_certificate_is_signed(digest):
    with TlsPostgres(digest) as server:
        assert await fetch_value(server.build_url("channel_binding=require"))


async def test_channel_binding_uses_any_password_source(server, tmp_path):
    escaped = quote(UNUSUAL_PASSWORD, safe="+?#[]")
    assert await fetch_value(server.build_url("channel_binding=require", f"unusual:{escaped}"))
    assert await fetch_value(server.build_url(f"password={escaped}", "unusual"))
    (tmp_path / ".pgpass").touch(0o600)
    (tmp_path / ".pgpass").write_text(f"*:*:*:outlast:{PASSWORD}")
    assert await fetch_value(server.build_url("channel_binding=require", "outlast"))
    with pytest.raises(JournalError, match="Check the user and the password"):
        await AsyncRuntime(server.build_url("channel_binding=require", "outlast:wrong")).list()


async def test_the_environment_and_a_service_supply_parameters(server, tmp_path, monkeypatch):
    (tmp_path / ".pg_service.conf").write_text(
        f"[journal]\nhost=localhost\nport={server.port}\nuser=trusted\ndbname=postgres\n"
        "options=-c search_path=custom"
    )
    assert await fetch_value("postgresql://?service=journal", "SHOW search_path") == "custom"
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    with pytest.raises(JournalError, match="channel_binding=require"):
        await fetch_value("postgresql://?service=journal")


@asynccontextmanager
async def terminate_tls(server):
    """A proxy that decrypts the connection, with a certificate that is not the server's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(server.directory / "other.crt", server.directory / "other.key")

    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def relay(reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", server.port)
        upstream_writer.write(await reader.readexactly(8))
        reply = await upstream_reader.readexactly(1)
        trusted = ssl.create_default_context(cafile=server.directory / "ca.crt")
        trusted.verify_flags = ssl.VERIFY_DEFAULT
        await upstream_writer.start_tls(trusted, server_hostname="localhost")
        writer.write(reply)
        await writer.start_tls(context)
        copies = copy(reader, upstream_writer), copy(upstream_reader, writer)
        await asyncio.gather(*copies, return_exceptions=True)

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        yield proxy.sockets[0].getsockname()[1]


async def test_channel_binding_detects_a_proxy_that_terminates_tls(server):
    async with terminate_tls(server) as port:
        url = server.build_url(f"host=127.0.0.1&port={port}&sslmode=require")
        assert await fetch_value(url)
        with pytest.raises(JournalError, match="channel binding check failed"):
            await AsyncRuntime(f"{url}&channel_binding=require").list()


async def test_connect_timeout_applies_to_each_host(server):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:
        ports = f"{unresponsive.getsockname()[1]},{server.port}"
        assert await fetch_value(server.build_url(f"port={ports}&connect_timeout=1"))


async def test_a_cancelled_query_is_cancelled_on_the_server(server):
    connection = await Database(server.build_url("channel_binding=require")).connect()
    with pytest.raises(TimeoutError):
        await connection.execute("SELECT pg_sleep(600)", timeout=0.2)
    assert await connection.fetchval("SELECT 1") == 1
    await async_wait_until(lambda: not connection._cancellations)
    await connection.close()
