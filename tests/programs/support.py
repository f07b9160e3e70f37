from textwrap import dedent

from outlast import Runtime
from outlast.tools import code_mode
from tests.support.agents import create_scripted_agent, create_tool_call, list_call_results


def create_program_call(code):
    return create_tool_call("run_code", code=dedent(code).strip())


def repeat_last_result(request):
    return list_call_results(request)[-1].text


def create_agent(*programs, tools=(), limits=None, **options):
    """Return an agent that runs each of `programs`, and answers with the last one's result."""
    script = *map(create_program_call, programs), repeat_last_result
    return create_scripted_agent(*script, tools=[code_mode(tools, **limits or {})], **options)


def run_program(code, tools=(), **options):
    with Runtime() as runtime:
        return runtime.run(create_agent(code, tools=tools, **options), "Go").output


def list_child_ids(run):
    starts = (event for event in run.history() if event.type == "tool_started" and event.child)
    return list(dict.fromkeys(event.child for event in starts))
