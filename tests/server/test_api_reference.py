"""The OpenAPI document describes every route, and the API page shows it."""

import re
from contextlib import closing

import jsonschema
import pytest
from playwright.sync_api import expect

from outlast import Schedule
from outlast.server import create_app
from outlast.tools import workspace
from tests.server.support import ThreadedServer
from tests.server.test_memories import save_memories
from tests.server.test_pages import echo_agent
from tests.server.test_workflow_pages import nap
from tests.support.agents import create_scripted_agent, create_tool_call


def iterate_operations(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield method, path, operation


def test_every_route_documents_its_response():
    document = create_app([echo_agent]).openapi()
    undocumented = []
    for method, path, operation in iterate_operations(document):
        response = operation["responses"]["200"]
        is_described = response["description"] != "Successful Response"
        if not (operation.get("description") and is_described and len(response["content"]) == 1):
            undocumented.append(f"{method} {path}")
    assert undocumented == []
    references = set(re.findall(r"#/components/schemas/([\w-]+)", str(document)))
    assert references <= document["components"]["schemas"].keys()


def test_responses_have_exactly_the_documented_fields(serve):
    call = create_tool_call("write_file", path="a.txt", content="a")
    writer = create_scripted_agent(call, "Done", name="writer", tools=[workspace()])
    client = serve(writer, echo_agent, Schedule(nap, "0 2 * * *", name="echo"))
    client.run(id="r")
    save_memories("a", "Likes tea.")
    document = client.get("/openapi.json").json()
    for schema in document["components"]["schemas"].values():
        schema["additionalProperties"] = False

    def verify_response(method, path, **options):
        url = path.format(id="r", name="echo")
        response = client.request(method, url, **options)
        assert response.status_code == 200, (path, response.text)
        content = document["paths"][path][method]["responses"]["200"]["content"]
        jsonschema.validate(response.json(), document | content["application/json"]["schema"])

    for method, path, operation in iterate_operations(document):
        if method == "get" and "application/json" in operation["responses"]["200"]["content"]:
            verify_response(method, path, params={"step": 1})
    completion = {"model": "echo", "messages": [{"role": "user", "content": "Hi"}]}
    verify_response("post", "/v1/chat/completions", json=completion)
    verify_response("post", "/api/schedules/{name}/pause")
    verify_response("post", "/api/runs/{id}/undo")
    verify_response("delete", "/api/runs/{id}")


@pytest.mark.exhaustive
def test_the_api_page_shows_the_token_defaults_limits_and_fields(exit_stack, page, home):
    app = create_app([echo_agent])
    url = exit_stack.enter_context(closing(ThreadedServer(app))).url
    page.goto(f"{url}/?token={app.state.token}#/api")
    expect(page.locator(".token-source")).to_contain_text(f"is in the file {home / 'token'}")
    page.locator(".token-source button").click()
    assert page.evaluate("navigator.clipboard.readText()") == (home / "token").read_text()
    expect(page.locator(".reference")).to_contain_text(re.compile("data in base64.*48 MB", re.S))
    operations = page.locator(".operation")
    route_count = len(list(iterate_operations(app.openapi())))
    expect(operations).to_have_count(route_count)
    expect(operations.locator("table:has(caption:text('Response')):has(td)")).to_have_count(
        route_count
    )
    start, listing = operations.nth(0), operations.nth(1)
    for operation in (start, listing):
        operation.locator("summary").click()
    expect(page).to_have_url(re.compile(r"open=post.*\+get"))
    page.reload()
    expect(page.locator(".operation[open]")).to_have_count(2)
    for operation, text in [
        (start, "files list of object, default [], at most 50 items"),
        (start, "files[].data string, required In base64."),
        (start, "pending[].run_id string The run that made the call"),
        (listing, "limit integer, in the query, default 50, at least 1, at most 1,000"),
        (listing, "runs[].cost number, or null The cost in US dollars"),
    ]:
        assert text in " ".join(operation.inner_text().split())
