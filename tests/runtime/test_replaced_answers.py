"""Answers that are not the model's text: `Verdict("replace")` and `tool(final=True)`."""

import asyncio
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field

from outlast import RunError, Verdict, ask_user, check_answer, check_call, check_prompt, tool
from outlast.cli.event_printer import EventPrinter
from outlast.testing import replay
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    echo_last_turn,
    get_last_request,
    list_call_results,
    summarize_turns,
)


@dataclass
class Ticket:
    title: str


def mask_digits(text):
    return Verdict("replace", text.replace("4111", "####"))


@tool(final=True)
def file_ticket(title: str) -> Ticket:
    if not title:
        raise ValueError("title is empty")
    return Ticket(title)


def join_deltas(events):
    return "".join(event.text for event in events if event.type == "text_delta")


def test_replaced_prompt_is_in_every_request(runtime):
    script = create_tool_call("ask_user", question="Which?"), "Noted", "Bye"
    agent = create_scripted_agent(*script, tools=[ask_user], guardrails=[check_prompt(mask_digits)])
    run = runtime.start(agent, "Card 4111")
    run.result()
    run.send("The 4111 one")
    run.result()
    run.send("Forget 4111")
    run.result()
    request = get_last_request(agent)
    assert summarize_turns(request)[::4] == ["Card ####", "Forget ####"]
    assert list_call_results(request)[0].text == "The #### one"
    assert "4111" not in f"{agent.model.requests}{run.get_messages()}"


def test_replaced_answer_is_the_only_one_that_callers_get(runtime, capsys, tmp_path):
    checked = []
    guardrails = [check_answer(mask_digits), check_answer(checked.append)]
    agent = create_scripted_agent("It is 4111", "Bye", guardrails=guardrails)
    run = runtime.send(agent, "Card?", id="chat", message_id="m1")
    events = list(run.events())
    assert run.result().output == join_deltas(events) == checked[0] == "It is ####"
    assert run.get_messages()[-1]["content"] == "It is ####"
    with EventPrinter() as print_event:
        for event in events:
            print_event(event)
    output = capsys.readouterr()
    assert output.out == "It is ####\n"
    assert "4111" not in output.err
    repeated = runtime.send(agent, "Card?", id="chat", message_id="m1")
    assert join_deltas(repeated.events()) == "It is ####"
    run.send("Thanks")
    run.result()
    assert summarize_turns(get_last_request(agent))[1] == "It is ####"
    (tmp_path / "run.jsonl").write_bytes(runtime.export("chat"))
    assert replay(agent, tmp_path / "run.jsonl").output == "Bye"


@pytest.mark.parametrize("replacement", [Ticket("####"), '{"title": "####"}'])
def test_replaced_answer_is_typed(runtime, replacement):
    guardrail = check_answer(lambda ticket: Verdict("replace", replacement))
    answer = create_tool_call("final_answer", title="4111")
    run = runtime.start(
        create_scripted_agent(answer, output_type=Ticket, guardrails=[guardrail]), "File it"
    )
    assert list(run.stream_output())[-1] == run.result().output == Ticket("####")
    assert "4111" not in str(list(run.stream_output()))


@pytest.mark.parametrize(
    ("guardrail", "message"),
    [
        (check_answer(lambda ticket: Verdict("replace", "Sorry")), "does not match output_type"),
        (check_answer(lambda ticket: Verdict("replace")), "a text that is not empty"),
        (check_call(lambda call: Verdict("replace", "add(2, 2)")), "a call cannot be replaced"),
    ],
)
def test_invalid_replacement_fails_the_run(runtime, guardrail, message):
    script = create_tool_call("add", a=1, b=2), '{"title": "3"}'
    agent = create_scripted_agent(*script, tools=[add], output_type=Ticket, guardrails=[guardrail])
    with pytest.raises(RunError, match=message):
        runtime.run(agent, "Add")


def test_final_tool_ends_the_turn_with_its_result(runtime, tmp_path):
    title = "x" * 50_000  # longer than the part of a result that a model sees
    calls = [
        create_tool_call("file_ticket", title=""),
        create_tool_call("file_ticket", title=title),
        create_tool_call("file_ticket", title="later"),
        create_tool_call("add", a=1, b=2),
    ]
    script = create_tool_call("file_ticket", title=""), calls, '{"title": "next"}'
    agent = create_scripted_agent(*script, tools=[file_ticket, add], output_type=Ticket)
    run = runtime.start(agent, "File it")
    assert run.result().output == Ticket(title)
    assert len(agent.model.requests) == 2
    run.send("Another")
    assert run.result().output == Ticket("next")
    assert summarize_turns(get_last_request(agent))[-3:] == [
        "results error ok ok ok",
        f'{{"title": "{title}"}}',
        "Another",
    ]
    (tmp_path / "run.jsonl").write_bytes(runtime.export(run.id))
    assert replay(agent, tmp_path / "run.jsonl", run_tools=True).status == "completed"
    changed = create_scripted_agent(tools=[tool(file_ticket, final=False), add], output_type=Ticket)
    with pytest.raises(AssertionError, match="the result of file_ticket"):
        replay(changed, tmp_path / "run.jsonl")


def test_final_result_is_checked_as_an_answer_and_streamed(runtime):
    final_add = tool(add, final=True)
    script = create_tool_call("add", a=1, b=1), create_tool_call("add", a=1, b=2)
    guardrail = check_answer(lambda answer: answer == "3" or "Make it 3.")
    agent = create_scripted_agent(*script, tools=[final_add], guardrails=[guardrail])
    run = runtime.start(agent, "Add")
    assert join_deltas(run.events()) == run.result().output == "3"
    assert summarize_turns(get_last_request(agent))[-2:] == ["2", "Make it 3."]


def test_message_during_a_final_call_gets_a_reply(runtime):
    final_add = tool(add, final=True, approval=True)
    agent = create_scripted_agent(create_tool_call("add", a=1, b=2), "Both", tools=[final_add])
    run = runtime.start(agent, "Add")
    (pending,) = run.result().pending
    run.send("Also this")
    run.approve(pending.call_id)
    assert run.result().output == "Both"


@dataclass
class Duplicate:
    title: str


class Person(BaseModel):
    full_name: str = Field(alias="fullName")


@pytest.mark.parametrize(
    ("output_type", "value"),
    [
        (Ticket | Duplicate, Duplicate("7")),
        (list[Person], [Person(fullName="Ana")]),
        (int | str, "7"),
    ],
)
def test_final_result_keeps_its_type(runtime, output_type, value):
    finish = tool(lambda: value, name="finish", final=True)
    agent = create_scripted_agent(
        create_tool_call("finish"), tools=[finish], output_type=output_type
    )
    assert runtime.run(agent, "Finish").output == value


def test_empty_final_result_is_an_empty_output(runtime):
    finish = tool(lambda: "", name="finish", final=True)
    agent = create_scripted_agent(create_tool_call("finish"), tools=[finish])
    assert runtime.run(agent, "Finish").output == ""


def list_answers(run):
    return [item["content"] for item in run.get_messages() if item["role"] == "assistant"]


@pytest.mark.parametrize(("action", "expected"), [("revise", ["No", "Bye"]), ("stop", ["No"])])
def test_messages_omit_an_answer_that_a_guardrail_blocked(runtime, action, expected):
    guardrail = check_answer(
        lambda answer: Verdict(action, "No cards.") if "41" in answer else None
    )
    run = runtime.start(create_scripted_agent("4111", "No", "Bye", guardrails=[guardrail]), "Card?")
    run.result()
    run.send("Thanks")
    run.result()
    assert list_answers(run) == expected


def test_fork_continues_from_the_replaced_answer(runtime):
    agent = create_scripted_agent("It is 4111", "Bye", guardrails=[check_answer(mask_digits)])
    run = runtime.start(agent, "Card?")
    run.result()
    fork = run.fork(1, "Thanks")
    assert fork.result().output == "Bye"
    assert list_answers(fork) == ["It is ####", "Bye"]
    assert summarize_turns(get_last_request(agent)) == ["Card?", "It is ####", "Thanks"]


@pytest.mark.parametrize("blocked_stage", ["model", "guardrail"])
def test_model_answers_again_if_a_message_supersedes_a_withheld_answer(runtime, blocked_stage):
    blocker = BlockingTool()

    async def block_at(stage):
        if stage == blocked_stage:
            await asyncio.to_thread(blocker.hold)

    async def answer_first(request):
        await block_at("model")
        return "It is 4111"

    async def check(answer):
        await block_at("guardrail")
        return mask_digits(answer)

    agent = create_scripted_agent(answer_first, "Both", guardrails=[check_answer(check)])
    run = runtime.start(agent, "Card?")
    blocker.wait()
    assert list_answers(run) == []
    run.send("Expiry?")
    blocker.opened.set()
    assert run.result().output == "Both"
    assert summarize_turns(get_last_request(agent)) == ["Card?", "Expiry?"]
    assert list_answers(run) == ["Both"]


def test_instructions_are_evaluated_again_for_a_replaced_prompt(runtime):
    agent = create_scripted_agent(
        echo_last_turn,
        instructions=lambda context: f"Topic: {context.history[-1].text}",
        guardrails=[check_prompt(mask_digits)],
    )
    runtime.run(agent, "Card 4111")
    assert [request.instructions for request in agent.model.requests] == ["Topic: Card ####"]
