"""The official reference servers, at their latest release on npm."""

import asyncio
import gzip
import json
import subprocess
from base64 import b64encode
from pathlib import Path

import pytest

from outlast.tools import mcp
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)
from tests.support.environment import require_executable, wait_until
from tests.support.fake_website import find_free_port, is_listening
from tests.support.npm import install_npm_packages
from tests.support.processes import kill_process, start_process

PNG = b"\x89PNG" + bytes(500)

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(300)]


@pytest.fixture(scope="session")
def server_scripts():
    packages = {
        name: f"@modelcontextprotocol/server-{name}" for name in ("everything", "filesystem")
    }
    modules = install_npm_packages(*packages.values())
    return {name: str(modules / package / "dist/index.js") for name, package in packages.items()}


async def run_calls(toolset, *steps):
    """Return the results of `steps`, after asserting that each call succeeded."""
    agent = create_scripted_agent(*steps, "Done.", tools=[toolset])
    await agent.arun("Go.")
    results = list_call_results(get_last_request(agent))
    assert [result.text for result in results if result.outcome != "ok"] == []
    return results


async def test_server_everything(server_scripts, caplog):
    data_url = f"data:text/plain;base64,{b64encode(b'kiln').decode()}"
    total, weather, image, blob, archive, report, listing, document, templated = await run_calls(
        mcp(server_scripts["everything"]),
        [
            create_tool_call("get-sum", a="2", b=3.5),
            create_tool_call("get-structured-content", location="Chicago"),
            create_tool_call("get-tiny-image"),
            create_tool_call("get-resource-reference", resourceType="Blob", resourceId=None),
            create_tool_call(
                "gzip-file-as-resource", name="a.gz", data=data_url, outputType="resource"
            ),
            create_tool_call("simulate-research-query", topic="kilns"),
            create_tool_call("list_resources"),
            create_tool_call("read_resource", uri="demo://resource/static/document/features.md"),
            create_tool_call("read_resource", uri="demo://resource/dynamic/blob/7"),
        ],
    )
    assert "5.5" in total.text
    assert "temperature" in json.loads(weather.text)  # valid JSON only if it appears once
    assert [image.media_type for image in image.images] == ["image/png"]
    assert "Resource 1: This is a base64 blob" in blob.text
    assert archive.text == "[binary data: demo://resource/session/a.gz]"
    assert report.text.startswith("# Research Report: kilns")
    assert "demo://resource/static/document/features.md" in listing.text
    assert "demo://resource/dynamic/text/{resourceId}" in listing.text
    assert document.text.startswith("# ")
    assert templated.text.startswith("Resource 7:")
    assert "left out" not in caplog.text


@pytest.mark.parametrize(("transport", "path"), [("sse", "sse"), ("streamableHttp", "mcp")])
async def test_server_everything_transport_is_detected_from_the_url(
    server_scripts, transport, path
):
    port = find_free_port()
    command = require_executable("node"), server_scripts["everything"], transport
    output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = start_process(*command, env={"PORT": str(port)}, **output)
    try:
        await asyncio.to_thread(wait_until, lambda: is_listening(port), 90)
        toolset = mcp(f"http://127.0.0.1:{port}/{path}")
        calls = [
            create_tool_call("echo", message="hi"),
            create_tool_call("simulate-research-query", topic="kilns"),
        ]
        echo, report = await run_calls(toolset, calls)
    finally:
        kill_process(process)
    assert echo.text == "Echo: hi"
    assert report.text.startswith("# Research Report: kilns")


async def test_server_filesystem(server_scripts, caplog):
    Path("picture.png").write_bytes(PNG)
    Path("archive.gz").write_bytes(gzip.compress(PNG))
    _, text, first_line, blob, picture, archive = await run_calls(
        mcp(server_scripts["filesystem"], str(Path.cwd())),
        create_tool_call("write_file", path="kilns.csv", content="Köln,1\nBonn,2"),
        [
            create_tool_call("read_text_file", path="kilns.csv", head=None, tail=None),
            create_tool_call("read_text_file", path="kilns.csv", head="1"),
            *(
                create_tool_call("read_media_file", path=n)
                for n in ("kilns.csv", "picture.png", "archive.gz")
            ),
        ],
    )
    assert (text.text, first_line.text, blob.text) == ("Köln,1\nBonn,2", "Köln,1", "Köln,1\nBonn,2")
    assert (picture.text, picture.images[0].data) == ("The image is attached.", PNG)
    assert archive.text == f"[binary data: {Path('archive.gz').resolve().as_uri()}]"
    assert "left out" not in caplog.text
