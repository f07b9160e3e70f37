from outlast import Runtime, ToolCall
from outlast.tools import loop_detection, stop_repeats
from tests.support.agents import add, create_scripted_agent


def test_work_is_linear_in_the_calls_of_a_reply(monkeypatch):
    serialized_calls = []
    serialize_call = loop_detection._get_call_key
    monkeypatch.setattr(
        loop_detection,
        "_get_call_key",
        lambda tool_call: serialized_calls.append(tool_call) or serialize_call(tool_call),
    )

    def count_operations(call_count):
        serialized_calls.clear()
        calls = [ToolCall("add", {"a": index, "b": 0}) for index in range(call_count)]
        agent = create_scripted_agent(calls, calls, "ok", tools=[add], guardrails=[stop_repeats()])
        with Runtime() as runtime:
            assert runtime.run(agent, "go").output == "ok"
        return len(serialized_calls)

    assert 0 < count_operations(100) <= 10 * count_operations(10)
