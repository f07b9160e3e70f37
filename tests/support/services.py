"""PostgreSQL, PgBouncer and Temporal on loopback, on free ports."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.environment import require_executable, wait_until

PASSWORD = "pg-secret-4f9a1c"
DATABASES = ["sqlite", pytest.param("postgres", marks=pytest.mark.exhaustive)]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def find_server_executable(name):
    """Debian keeps the servers off PATH."""
    directories = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(map(str, directories))) or require_executable(
        name
    )


class Service:
    """A server with a data directory and a port, both of which survive a restart."""

    refuses_root = True
    stop_signal = signal.SIGINT

    def __init__(self):
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="outlast-service-"))
        self.process = None
        self.options = {"cwd": self.directory}
        if self.refuses_root and hasattr(os, "geteuid") and os.geteuid() == 0:
            shutil.chown(self.directory, "nobody")
            self.options["user"] = "nobody"

    def start(self):
        log = self.directory / "log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                self.command(), stdout=output, stderr=output, **self.options
            )
        wait_until(lambda: self.process.poll() is not None or self.is_ready(), 90)
        assert self.process.poll() is None, log.read_text()

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self, signal_number=None):
        if self.process:
            self.process.send_signal(signal_number or self.stop_signal)
            self.process.wait()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.directory)


class Postgres(Service):
    stop_signal = getattr(signal, "SIGQUIT", signal.SIGTERM)  # as in a crash

    def __init__(self, fsync=False, also_on=None):
        """Without `fsync` it still survives its own crash, though not the machine's."""
        super().__init__()
        addresses = ",".join(filter(None, ["127.0.0.1", also_on]))
        self.settings = [f"listen_addresses={addresses}", f"fsync={fsync}", "max_connections=200"]

    def command(self):
        if not (self.directory / "data").exists():
            (self.directory / "password").write_text(PASSWORD)
            options = "-D data -U outlast --pwfile password -A password -E UTF8 --no-locale -N"
            initdb = [find_server_executable("initdb"), *options.split()]
            subprocess.run(initdb, check=True, capture_output=True, **self.options)
            (self.directory / "data" / "pg_hba.conf").write_text("host all all samenet password")
        settings = [f"--{setting}" for setting in self.settings]
        return [
            find_server_executable("postgres"),
            "-D",
            "data",
            "-p",
            str(self.port),
            "-k",
            "",
            *settings,
        ]

    def is_ready(self):
        command = [
            find_server_executable("pg_isready"),
            "-q",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
        ]
        return super().is_ready() and subprocess.run(command).returncode == 0

    def url(self, database="postgres"):
        return f"postgresql://outlast:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, url=None):
        command = [find_server_executable("psql"), "-XAtqc", statement, url or self.url()]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def new_database(self, options=""):
        self.sql(f"CREATE DATABASE {(name := f'test_{secrets.token_hex(6)}')} {options}")
        return self.url(name)


class PgBouncer(Service):
    stop_signal = signal.SIGTERM

    def __init__(self, postgres, mode):
        super().__init__()
        self.postgres, self.mode = postgres, mode

    def command(self):
        (self.directory / "users").write_text(f'"outlast" "{PASSWORD}"')
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = plain\nauth_file = users\npool_mode = {self.mode}\n"
            "server_round_robin = 1\n"
        )
        return [find_server_executable("pgbouncer"), "pgbouncer.ini"]

    def url(self, direct):
        return direct.replace(f":{self.postgres.port}/", f":{self.port}/")


class Temporal(Service):
    refuses_root = False
    stop_signal = getattr(signal, "SIGKILL", signal.SIGTERM)

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def command(self):
        options = (
            f"--headless --ip 127.0.0.1 --port {self.port} --db-filename temporal.db "
            "--namespace other --sqlite-pragma journal_mode=wal --sqlite-pragma synchronous=off"
        )
        return [require_executable("temporal"), "server", "start-dev", *options.split()]

    def is_ready(self):
        command = [require_executable("temporal"), "workflow", "count", "--address", self.address]
        return super().is_ready() and not subprocess.run(command, capture_output=True).returncode


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """A database of the test's own."""
    url = postgres.new_database()
    yield url
    postgres.sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture(scope="session")
def temporal():
    with Temporal() as server:
        yield server
