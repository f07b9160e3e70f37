"""The supervisor process, which runs a conversation's commands and kills them at EOF on stdin."""

import codecs
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from outlast.tools.workspaces.shell import processes
from outlast.tools.workspaces.shell.protocol import (
    MAX_LOG_BYTES,
    CommandOutput,
    CommandReport,
    LaunchConfig,
    StartCommand,
    StopCommand,
    encode_line,
)
from outlast.tools.workspaces.shell.screen import Screen

HEAD_BYTES = 4_000
TAIL_BYTES = 8_000

_POLL_INTERVAL_SECONDS = 0.05
_IDLE_THRESHOLD_SECONDS = 1.5
_STARTUP_TIMEOUT_SECONDS = 30
_CONTROL_SEQUENCE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b]*(?:\a|\x1b\\)|\x1b[ -/]*[0-~]|\r+(?=\n)"
)
_POSSIBLE_BINARY_DATA = re.compile(r"[\0\ufffd](?:[^\0\ufffd]{0,200}[\0\ufffd]){100,}")
_LOCAL_ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0):(\d{2,5})")
_IS_POSIX = sys.platform != "win32"
_stdout_lock = threading.Lock()


def _send_message(message: CommandOutput | CommandReport) -> None:
    with _stdout_lock, suppress(OSError):
        sys.stdout.buffer.write(encode_line(message))
        sys.stdout.buffer.flush()


def _decode_output(data: bytes) -> str:
    return _POSSIBLE_BINARY_DATA.sub(_replace_binary_data, data.decode(errors="replace"))


def _replace_binary_data(match: re.Match[str]) -> str:
    """Replace binary data. Text may have NULs (a name list) or invalid bytes, but not both."""
    text = match[0]
    return "[binary data]" if "\0\0" in text or ("\0" in text and "\ufffd" in text) else text


class OutputCapture:
    """A command's output, captured with bounded memory and disk usage."""

    def __init__(self, log_path: Path) -> None:
        self.log_path = log_path
        self.file = log_path.open("ab", buffering=0)
        self.is_reported = False
        self._size = self._scrolled_size = self._sent_size = 0
        self._screen = Screen()
        self._head = self._tail = self._unsent = b""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lock = threading.Lock()

    def append_output(self, data: bytes) -> None:
        with self._lock:
            # Redraws are applied first, so that they push no other line out of the head or tail.
            scrolled = self._screen.feed(data)
            self._head, self._tail = self._extend_head_and_tail(scrolled)
            self._scrolled_size += len(scrolled)
            self._unsent = (self._unsent + data[-TAIL_BYTES:])[-TAIL_BYTES:]
            self._size += len(data)
        # On a full disk, the log is incomplete but the command continues.
        with suppress(OSError):
            # For a background command, the most recent output is the most useful.
            if self.is_reported and self.file.tell() >= MAX_LOG_BYTES:
                self.file.truncate(self.file.seek(0))
            if self.file.tell() < MAX_LOG_BYTES:
                self.file.write(data)

    def _extend_head_and_tail(self, data: bytes) -> tuple[bytes, bytes]:
        head_space = HEAD_BYTES - len(self._head)
        tail = self._tail + data[head_space:][-TAIL_BYTES:]
        return self._head + data[:head_space], tail[-TAIL_BYTES:]

    def take_unsent_output(self) -> str:
        with self._lock:
            data = self._unsent
            self._unsent = b""
            omitted_byte_count = self._size - self._sent_size - len(data)
            self._sent_size = self._size
        notice = f"\n[… {omitted_byte_count:,} bytes left out …]\n" if omitted_byte_count else ""
        return notice + _CONTROL_SEQUENCE.sub("", self._decoder.decode(data))

    def get_summary(self) -> str:
        with self._lock:
            screen_text = self._screen.get_text()
            size = self._size
            head, tail = self._extend_head_and_tail(screen_text)
            omitted_byte_count = self._scrolled_size + len(screen_text) - len(head) - len(tail)
        if omitted_byte_count:
            log_extent = (
                "all of it" if size <= MAX_LOG_BYTES else f"the first {MAX_LOG_BYTES >> 20} MB"
            )
            omission_notice = (
                f"\n[… {omitted_byte_count:,} bytes left out. {self.log_path} has {log_extent} …]\n"
            )
            return _decode_output(head) + omission_notice + _decode_output(tail)
        return _decode_output(head + tail)


class Job:
    def __init__(self, request: StartCommand, launch: LaunchConfig) -> None:
        output_directory = Path(launch.temporary, "output")
        output_directory.mkdir(parents=True, exist_ok=True)
        self.request = request
        self.is_stopping = False
        self.capture = OutputCapture(output_directory / f"{request.id}.log")
        self._output_ended = threading.Event()
        # Written to the pipe on exit: there is no EOF while a leftover process has the pipe open.
        self._end_sentinel = os.urandom(16)
        stdin_path = output_directory / f"{request.id}.input" if request.input else Path(os.devnull)
        if request.input:
            stdin_path.write_bytes(request.input.encode())
        self._read_fd, self._write_fd = os.pipe()
        with ExitStack() as cleanup_on_error, stdin_path.open("rb") as stdin:
            for fd in (self._read_fd, self._write_fd):
                cleanup_on_error.callback(os.close, fd)
            self.process = subprocess.Popen(
                request.argv,
                cwd=launch.root,
                stdin=stdin,
                stdout=self._write_fd,
                stderr=self._write_fd,
                # Without a controlling terminal, no program can prompt for a password.
                start_new_session=True,
                preexec_fn=processes.become_subreaper if _IS_POSIX else None,
            )
            cleanup_on_error.pop_all()
        for target in (self._read_output, self._wait_for_exit, self._monitor_process):
            threading.Thread(target=target, daemon=True).start()

    def _read_output(self) -> None:
        with self.capture.file:
            while data := os.read(self._read_fd, 1 << 20):
                before, sentinel, after = data.partition(self._end_sentinel)
                self.capture.append_output(before + after)
                if sentinel:
                    self._output_ended.set()
        os.close(self._read_fd)
        self._output_ended.set()

    def _wait_for_exit(self) -> None:
        exit_code = self.process.wait()
        # A barrier: the broker logs the files that the process closed before it serves this call,
        # so the write log is complete when the command's snapshot reads it.
        with suppress(OSError):
            self.capture.log_path.parent.mkdir()
        if self.capture.is_reported:
            os.write(self._write_fd, f"\n[ended with exit code {exit_code}]\n".encode())
            # `kill PID` signals only the shell, but is meant for the server that it started too.
            if exit_code < 0:
                processes.kill_tree(self.process.pid)
        os.write(self._write_fd, self._end_sentinel)
        os.close(self._write_fd)

    def _monitor_process(self) -> None:
        request = self.request
        pid = self.process.pid
        report = CommandReport(request.id, "", pid=pid, log=str(self.capture.log_path))
        start_time = last_active_time = time.monotonic()
        while not self._output_ended.wait(_POLL_INTERVAL_SECONDS):
            self._send_output()
            now = time.monotonic()
            if self.is_stopping or (now - start_time > request.timeout and not request.background):
                processes.kill_tree(pid)
                self._output_ended.wait(5)
                report.stopped = True
                break
            if request.background:
                process_tree = processes.list_process_tree(pid)
                report.ports = self._find_ports(process_tree)
                if any(process.state in "RD" for process in process_tree):
                    last_active_time = now
                is_startup_timed_out = now - start_time > min(
                    request.timeout, _STARTUP_TIMEOUT_SECONDS
                )
                if (
                    report.ports
                    or is_startup_timed_out
                    or now - last_active_time > _IDLE_THRESHOLD_SECONDS
                ):
                    break
        else:
            report.exit_code = self.process.wait()
        self._send_output()
        self.capture.is_reported = True
        report.output = self.capture.get_summary()
        _send_message(report)

    def _send_output(self) -> None:
        if text := self.capture.take_unsent_output():
            _send_message(CommandOutput(self.request.id, text))

    def _find_ports(self, process_tree: list[processes.Process]) -> list[int]:
        if sys.platform == "linux":
            return processes.get_process_ports(process_tree)
        return sorted(set(map(int, _LOCAL_ADDRESS.findall(self.capture.get_summary()))))

    def is_alive(self) -> bool:
        """Return True if any process in the job's process group still exists."""
        try:
            os.killpg(self.process.pid, 0)
        except OSError, AttributeError:
            return self.process.returncode is None
        return True


def serve_requests(launch: LaunchConfig) -> None:
    jobs: dict[int, Job] = {}
    try:
        for request in map(
            msgspec.json.Decoder(StartCommand | StopCommand).decode, sys.stdin.buffer
        ):
            jobs = {id: job for id, job in jobs.items() if job.is_alive()}
            if isinstance(request, StartCommand):
                try:
                    jobs[request.id] = Job(request, launch)
                except (OSError, ValueError) as error:
                    _send_message(
                        CommandReport(request.id, f"The command could not be started: {error}", 126)
                    )
            elif job := jobs.get(request.id):
                job.is_stopping = True
    finally:
        # Without a subreaper, orphans can be found only through their process group.
        if sys.platform != "linux":
            for job in filter(Job.is_alive, jobs.values()):
                processes.kill_tree(job.process.pid)


def main() -> None:
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=LaunchConfig)
    processes.initialize_supervisor()
    processes.become_subreaper()
    try:
        if launch.rules is None:
            serve_requests(launch)
        else:
            from outlast.tools.workspaces.sandbox.broker import run_sandboxed

            run_sandboxed(launch, serve_requests)
    finally:
        processes.kill_descendants(os.getpid())
        shutil.rmtree(launch.temporary, ignore_errors=True)
    os._exit(0)
