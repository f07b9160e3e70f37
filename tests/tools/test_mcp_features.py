"""Results, tool changes, tasks and resources, against a mock server and the SDK's."""

import asyncio
import signal
import sys
from base64 import b64encode
from pathlib import Path

import pytest
from mcp_types import CallToolResult

from outlast import Runtime
from outlast.core.errors import RunError, ToolError
from outlast.testing import replay
from outlast.tools import mcp
from outlast.tools.mcp_client.results import convert_tool_result
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
)
from tests.support.environment import ROOT
from tests.support.fake_website import find_free_port
from tests.support.processes import run_process
from tests.tools.test_mcp import load_tools, posix
from tests.tools.test_mcp import start_http_server as start_http_server

MOCK_SERVER = str(ROOT / "tests/support/mcp_mock_server.py")
PNG = b"\x89PNG" + bytes(300)
IMAGE = {"type": "image", "data": b64encode(PNG).decode(), "mimeType": "image/png"}


def build_text(text):
    return {"type": "text", "text": text}


def build_blob(data, mime_type):
    resource = {"uri": "file:///a", "mimeType": mime_type, "blob": b64encode(data).decode()}
    return {"type": "resource", "resource": resource}


def convert(*content, **fields):
    return convert_tool_result(CallToolResult.model_validate({"content": content, **fields}))


def count_requests(method):
    return Path("requests").read_text().split().count(method)


def get_tool_names(request):
    return [spec.name for spec in request.tools]


@pytest.mark.parametrize(
    ("texts", "structured_content", "expected"),
    [
        (["2 vans."], {"vans": ["A", "B"]}, '2 vans.\n{"vans":["A","B"]}'),
        (["Order 7."], {"order": 7, "left": 7}, 'Order 7.\n{"order":7,"left":7}'),
        (["5"], {"remaining": 5}, '5\n{"remaining":5}'),
        ([], {"city": "Köln"}, '{"city":"Köln"}'),
        ([], {"result": []}, '{"result":[]}'),
        (['{ "b": 1,\n"a": 2}'], {"a": 2, "b": 1}, '{ "b": 1,\n"a": 2}'),
        (["5"], {"result": 5}, "5"),
        (["a", "b"], {"result": ["a", "b"]}, "a\nb"),
        (["text"], {"content": "text"}, "text"),
        (
            ["x" * 200],
            {"n": 1, "body": "x" * 200},
            "x" * 200 + '\n{"n":1,"body":"[the content above]"}',
        ),
    ],
)
def test_structured_content_is_added_unless_it_repeats_the_text(
    texts, structured_content, expected
):
    assert convert(*map(build_text, texts), structuredContent=structured_content).text == expected


def test_structured_content_accompanies_an_error_and_never_repeats_an_image():
    with pytest.raises(ToolError, match=r'No\.\n\{"code":7\}'):
        convert(build_text("No."), structuredContent={"code": 7}, isError=True)
    result = convert(IMAGE, structuredContent={"png": IMAGE["data"], "width": 3})
    assert result.text == '{"png":"[the content above]","width":3}'


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (build_blob("\ufeffKöln,1".encode(), "text/csv"), "Köln,1"),
        (build_blob("Köln".encode("utf-16"), "text/plain; charset=UTF-16"), "Köln"),
        (build_blob(b"K\xf6ln", "text/plain"), "K\ufffdln"),
        (build_blob(b"a: 1", None), "a: 1"),
        (build_blob(b"\x1f\x8b\x08", "application/gzip"), "[binary data: file:///a]"),
        (build_blob(b"a\0b", None), "[binary data: file:///a]"),
        ({"type": "image", "data": "PHN2Zy8+", "mimeType": "image/svg+xml"}, "<svg/>"),
        (IMAGE | {"data": "a"}, "[image/png content, which can't be shown]"),
    ],
)
def test_a_blob_is_shown_if_it_is_text(block, expected):
    result = convert(block)
    assert (result.text, result.images) == (expected, [])


def test_an_image_is_recognized_by_its_content():
    result = convert(build_blob(PNG, None), IMAGE | {"mimeType": "image/jpg"})
    assert [(image.data, image.media_type) for image in result.images] == [(PNG, "image/png")] * 2


@pytest.mark.parametrize("opener", ["open_billing", "open_billing_silently"])
def test_an_announced_tool_is_callable_in_the_next_step_and_in_replay(opener):
    agent = create_scripted_agent(
        create_tool_call(opener), create_tool_call("pay_invoice"), "Done.", tools=[mcp(MOCK_SERVER)]
    )
    with Runtime() as runtime:
        run = runtime.start(agent, "Pay.")
        assert run.result().output == "Done."
        assert len(filter_events(run, "agent_set")) == 2
        Path("run.jsonl").write_bytes(runtime.export(run.id))
    assert list_call_results(get_last_request(agent))[-1].text == "Paid."
    assert replay(agent, "run.jsonl").output == "Done."  # the same server, which has the tool
    assert (
        replay(create_scripted_agent(tools=[mcp(MOCK_SERVER, "--new")]), "run.jsonl").output
        == "Done."
    )
    assert Path("payments").read_text() == "paid\n"


def test_tools_are_not_listed_again_without_a_change():
    calls = [create_tool_call("echo_result", content=[])] * 5
    create_scripted_agent(*calls, "Done.", tools=[mcp(MOCK_SERVER)]).run("Go.")
    assert (count_requests("tools/list"), count_requests("resources/list")) == (1, 1)


def test_an_announced_tool_can_require_approval():
    script = create_tool_call("open_billing"), create_tool_call("pay_invoice")
    with pytest.raises(RunError, match="add it to expected_tools"):
        create_scripted_agent(*script, tools=[mcp(MOCK_SERVER, approval="pay_invoice")]).run("Pay.")
    toolset = mcp(MOCK_SERVER, approval="pay_invoice", expected_tools="pay_invoice")
    assert (
        create_scripted_agent(*script, tools=[toolset]).run("Pay.").pending[0].name == "pay_invoice"
    )


@posix
def test_a_run_that_is_killed_inside_an_announced_tool_resumes_without_it():
    code = f"""if True:
        from outlast.tools import mcp
        from tests.support.agents import create_tool_call, create_scripted_agent
        script = create_tool_call("open_billing"), create_tool_call("pay_invoice", kill_client=True)
        create_scripted_agent(*script, tools=[mcp({MOCK_SERVER!r})]).run("Pay.", id="payment")"""
    assert run_process(sys.executable, "-c", code).returncode == -signal.SIGKILL
    agent = create_scripted_agent("", "", "Checked.", tools=[mcp(MOCK_SERVER)])
    with Runtime() as runtime:
        assert runtime.resume(agent, "payment").result().output == "Checked."
        Path("run.jsonl").write_bytes(runtime.export("payment"))
    assert list_call_results(get_last_request(agent))[-1].outcome == "unknown"
    assert "pay_invoice" not in get_tool_names(get_last_request(agent))
    assert replay(agent, "run.jsonl").output == "Checked."
    assert Path("payments").read_text() == "paid\n"


@pytest.mark.parametrize("version", ["--legacy", "--modern"])
async def test_a_task_only_tool_runs_as_a_task(version):
    survey = (await load_tools(mcp(MOCK_SERVER, version)))["survey"]
    assert (await survey(outcome="completed")).text == "The survey completed."
    with pytest.raises(ToolError, match="The survey failed"):
        await survey(outcome="failed")
    poll_count = count_requests("tasks/get")
    pending_call = asyncio.create_task(survey(outcome="working"))
    while count_requests("tasks/get") == poll_count:
        await asyncio.sleep(0.01)
    pending_call.cancel()
    await asyncio.wait([pending_call])
    with pytest.raises(ToolError, match="may have had its effect"):
        await survey(outcome="crash")
    assert (count_requests("tools/call"), count_requests("tasks/cancel")) == (4, 1)


async def test_a_task_only_tool_is_omitted_if_the_server_accepts_no_tasks():
    assert "survey" not in await load_tools(mcp(MOCK_SERVER, "--no-tasks"))


def test_resources_are_listed_in_pages_and_read():
    toolsets = [
        mcp(MOCK_SERVER, "--resources"),
        mcp(MOCK_SERVER, "--resources", only=["read_resource"]),
        mcp(MOCK_SERVER, "--resources", prefix="off_", resources=False),
        mcp(MOCK_SERVER, prefix="empty_"),
    ]
    calls = [
        create_tool_call("list_resources"),
        create_tool_call("list_resources", cursor="2"),
        create_tool_call("read_resource_2", uri="notes://2"),
    ]
    agent = create_scripted_agent(calls, "Done.", tools=toolsets)
    agent.run("Read.")
    assert [name for name in get_tool_names(get_last_request(agent)) if "resource" in name] == [
        "list_resources",
        "read_resource",
        "read_resource_2",
    ]
    assert [result.text for result in list_call_results(get_last_request(agent))] == [
        "notes://1 | Note 1\nFor more resources, call again with the cursor: 2",
        "notes://2 | Note 2",
        "Text of notes://2",
    ]


def test_a_link_to_an_unlisted_resource_can_be_read():
    link = {"type": "resource_link", "uri": "notes://9", "name": "Report"}
    script = (
        create_tool_call("echo_result", content=[link]),
        create_tool_call("read_resource", uri="notes://9"),
        "Done.",
    )
    agent = create_scripted_agent(*script, tools=[mcp(MOCK_SERVER)])
    agent.run("Read.")
    texts = [result.text for result in list_call_results(get_last_request(agent))]
    assert texts == ["Report: notes://9", "Text of notes://9"]


@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
async def test_the_sdks_server_announces_a_tool_over_http(start_http_server, transport, path):
    port = find_free_port()
    start_http_server(transport, port)
    async with mcp(f"http://127.0.0.1:{port}/{path}").open() as kit:
        tools = {tool.name: tool for tool in kit.tools}
        assert await kit.refresh() is None
        await tools["announce_tool"]()
        async with asyncio.timeout(30):
            while not (changed_kit := await kit.refresh()):
                await asyncio.sleep(0.01)
    assert changed_kit.tools[-1].name == "repeat_text"
    assert len((await changed_kit.tools[-1](count=2_000_000)).text) == 2_000_000
