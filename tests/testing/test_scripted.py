from outlast import Reply
from tests.support.agents import create_scripted_agent, create_tool_call, list_call_results


def page(number: int) -> str:
    return f"page {number} " + "word " * 30


def test_a_summary_neither_consumes_an_entry_nor_rewinds_the_script():
    script = [create_tool_call("page", number=number) for number in range(40)]
    agent = create_scripted_agent(*script, "done", tools=[page], window=1000)
    assert agent.run("Read").output == "done"
    requests = agent.model.requests
    assert any(request.is_summary for request in requests)
    steps = [request for request in requests[1:] if not request.is_summary]
    assert [list_call_results(request)[-1].text for request in steps] == [*map(page, range(40))]


def test_an_empty_reply_consumes_its_entry():
    assert create_scripted_agent("", Reply(reasoning="Hm."), "done").run("Go").output == "done"
