"""Assistant scenarios with a scripted model: python scenarios.py NAME [CRASH_AT] [URL]

With CRASH_AT, the process sends itself SIGKILL when a command prints that text.
"""

import json
import os
import signal
import sys

from outlast import ToolCall
from outlast.assistant import assistant
from outlast.core.messages import ResultsTurn
from outlast.testing import ScriptedModel

APP_SOURCE = """\
from wsgiref.simple_server import make_server

from bottle import Bottle, redirect, request

from shortener.store import Store

app, store = Bottle(), Store("links.db")
app.post("/")(lambda: store.add(request.forms["url"]))
app.get("/<code>")(lambda code: redirect(store.find(code)))
make_server("127.0.0.1", 0, app).serve_forever()
"""
STORE_SOURCE = """\
import sqlite3


class Store:
    def __init__(self, path):
        self.db = sqlite3.connect(path, isolation_level=None)
        self.db.execute("create table if not exists links (code primary key, url)")

    def add(self, url):
        code = url.encode().hex()[-6:]
        self.db.execute("replace into link values (?, ?)", (code, url))
        return code

    def find(self, code):
        return self.db.execute("select url from links where code = ?", (code,)).fetchone()[0]
"""
SCRAPER_TEMPLATE = """\
import re, sys, time
from urllib.request import urlopen

page = urlopen(sys.argv[1]).read().decode()
print("fetched")
time.sleep(float(sys.argv[2]))
rows = re.findall(r'class="{name}">(.*?)<.*?class="price">(.*?)<', page)
open("books.csv", "w").write("".join(f"{{a}},{{b}}\\n" for a, b in rows))
print(len(rows), "books")
"""


def create_write_call(path, content):
    return ToolCall("write_file", {"path": path, "content": content})


def create_command_call(command, **options):
    return ToolCall("run_command", {"command": command, **options})


def get_shortener_reply(results, delay_seconds, _):
    """Return the next reply from the last result alone, so the script also works after a crash."""
    if not results:
        return [
            create_write_call("app.py", APP_SOURCE),
            create_write_call("shortener/store.py", STORE_SOURCE),
            create_write_call("requirements.txt", "bottle\n"),
            create_write_call("README.md", "# Links\n"),
            create_command_call(
                "python -m venv .venv && pip install -q -r requirements.txt", timeout=600
            ),
        ]
    last_result = results[-1]
    server = next(
        (result.details for result in reversed(results) if "url" in (result.details or {})), None
    )
    if last_result.outcome == "unknown":
        return create_command_call(f"kill -0 {server['pid']}")
    if not server or "have ended" in last_result.text:
        return create_command_call("python app.py", background=True)
    if last_result.details is server:
        return create_command_call(
            f"code=$(curl -f -d url=https://example.com/long {server['url']}) && echo shortened "
            f"&& sleep {delay_seconds} "
            f"&& curl -o /dev/null -w '%{{redirect_url}}' {server['url']}/$code"
        )
    if "error: 500" in last_result.text:
        return create_command_call(f"tail {server['log']}")
    if "no such table: link" in last_result.text:
        fix = {"path": "shortener/store.py", "old": "into link ", "new": "into links "}
        restart = (
            create_command_call(f"kill {server['pid']}"),
            create_command_call("python app.py", background=True),
        )
        return [ToolCall("edit_file", fix), *restart]
    return last_result.text


def get_scraper_reply(results, delay_seconds, url):
    if not results:
        return ToolCall("read_page", {"url": url, "html": True})
    if len(results) == 1:
        name = results[0].text.split('<h3 class="')[1].split('"')[0]
        return create_write_call("scrape.py", SCRAPER_TEMPLATE.format(name=name))
    if results[-1].call.name == "write_file" or results[-1].outcome == "unknown":
        return create_command_call(f"python scrape.py {url} {delay_seconds}")
    return results[-1].text


SCENARIOS = {"shortener": get_shortener_reply, "scraper": get_scraper_reply}


def main(name, crash_at="", url=""):
    def get_reply(request):
        turns = [turn for turn in request.turns if isinstance(turn, ResultsTurn)]
        results = [result for turn in turns for result in turn.results]
        delay_seconds = 100 if crash_at else 0
        return SCENARIOS[name](results, delay_seconds, url)

    def kill_on_output(event):
        if crash_at and event.type == "tool_output" and crash_at in event.text:
            os.kill(os.getpid(), signal.SIGKILL)

    agent = assistant("project", model=ScriptedModel(get_reply))
    result = agent.run(f"Write a {name}", id=name, on_event=kill_on_output)
    print(json.dumps([result.status, result.verified, result.output]))


if __name__ == "__main__":
    main(*sys.argv[1:])
