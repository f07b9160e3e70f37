"""Run the hidden check that comes on standard input, in the current directory."""

import re
import runpy
import subprocess
import sys
from pathlib import Path


def run(script, *arguments, input=""):
    """What a script prints."""
    command = ["bash" if script.endswith(".sh") else sys.executable, script, *arguments]
    return subprocess.check_output(command, input=input, text=True, timeout=15)


def load(script):
    """The names that a script defines."""
    return runpy.run_path(script)


def read(file):
    return Path(file).read_text()


def write(file, text):
    Path(file).write_text(text)


def numbers(text):
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", text)]


exec(sys.stdin.read())
