from tests.support.processes import run_python
from tests.testing.test_tracing import (  # noqa: F401
    build_span_tree,
    find_spans,
    get_attributes,
    receiver,
)

SCRIPT = """
from outlast import Runtime, workflow
from outlast.testing import skip_time
from tests.support.agents import create_scripted_agent

helper = create_scripted_agent("secret answer", name="helper")

@workflow
async def nap(context) -> None:
    await context.sleep(3600)

@workflow
async def flow(context, text: str) -> int:
    await context.map(lambda item: context.run_agent(helper, item), [text, text])
    await context.run_workflow(nap)
    return await context.run_step(len, await context.wait_for_signal("go"))

with skip_time(), Runtime() as runtime:
"""


def test_a_workflow_is_one_trace_across_processes(receiver):  # noqa: F811
    run_python("-c", SCRIPT + "    runtime.run(flow, 'secret input', id='one')")
    run_python("-c", SCRIPT + "    runtime.get('one', flow).signal('go', 'secret value')")
    spans = receiver.spans
    helper = ("execute_tool helper", [("invoke_agent helper", [("chat scripted", [])])])
    first_nap = ("execute_tool nap", [("invoke_workflow nap", [])])
    second_nap = ("execute_tool nap", [("invoke_workflow nap", [("wait sleep", [])])])
    resumes = [
        ("invoke_workflow flow", [("execute_tool len", []), ("wait go", [])]),
        ("invoke_workflow flow", [second_nap]),
    ]
    assert build_span_tree(spans) == [
        ("invoke_workflow flow", [helper, helper, first_nap, *resumes])
    ]
    assert len({span.trace_id for span in spans}) == 1
    assert not any(span.status.code for span in spans) and b"secret" not in receiver.bodies
    [wait], [*_, last] = find_spans(spans, "wait go"), find_spans(spans, "invoke_workflow flow")
    assert wait.start_time_unix_nano < last.start_time_unix_nano < wait.end_time_unix_nano
    assert get_attributes(wait)["outlast.step.kind"] == "signal"
    assert get_attributes(last)["gen_ai.workflow.name"] == "flow"
