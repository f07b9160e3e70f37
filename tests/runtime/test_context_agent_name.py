from outlast import Agent, Context, ToolCall
from outlast.testing import ScriptedModel


def test_the_context_names_the_current_agent():
    names = []

    def record_name(context: Context) -> None:
        names.append(context.agent_name)

    calls = [ToolCall(name) for name in ("record_name", "transfer_to_billing", "record_name")]
    model = ScriptedModel(*calls, "Done.")
    billing = Agent("billing", model, [record_name])
    Agent("support", model, [record_name], handoffs=[billing]).run("Go.")
    assert names == ["support", "billing"]
