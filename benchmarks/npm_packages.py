"""npm packages that benchmarks install in the user's cache directory, and a tokenizer from one."""

import json
import subprocess
from collections.abc import Collection, Sequence

from loop import CACHE

NPM_DIRECTORY = CACHE / "npm"
COUNT_TOKENS = """
const { encode } = require("gpt-tokenizer/encoding/o200k_base");
const texts = JSON.parse(require("fs").readFileSync(0, "utf8"));
console.log(JSON.stringify(texts.map((text) => encode(text).length)));
"""


def install_packages(names: Collection[str]) -> None:
    if not all((NPM_DIRECTORY / "node_modules" / name).exists() for name in names):
        command = ["npm", "install", "--prefix", NPM_DIRECTORY, "--ignore-scripts", "--silent"]
        subprocess.run([*command, *names], check=True)


def count_tokens(texts: Sequence[str]) -> list[int]:
    """Return the length of each text in OpenAI's o200k_base encoding."""
    install_packages(["gpt-tokenizer"])
    command = ["node", "--eval", COUNT_TOKENS]
    output = subprocess.check_output(command, input=json.dumps(texts).encode(), cwd=NPM_DIRECTORY)
    return json.loads(output)
