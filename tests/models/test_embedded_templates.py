"""Call syntaxes that are detected in real chat templates, from the copies that TRL ships."""

import json
import subprocess
import sys
import zipfile

import jinja2
import pytest

from outlast.core.errors import ModelError
from outlast.core.messages import (
    CallResult,
    ModelTurn,
    Reply,
    Request,
    ResultsTurn,
    ToolCall,
    UserTurn,
)
from outlast.models.embedded.decoding.prompt import build_request_chat
from outlast.models.embedded.decoding.syntax import detect_syntax
from tests.models.scripted_backend import ScriptedBackend, build_tool_spec

pytestmark = pytest.mark.xdist_group("embedded_templates")

TOOLS = [build_tool_spec("weather", "city")]


def raise_template_error(message):
    raise ModelError(message)


@pytest.fixture(scope="module")
def create_renderer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trl")
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "-q", "trl==1.21.1"]
    subprocess.run(command, cwd=directory, check=True)
    [wheel] = directory.glob("trl-*.whl")
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.add_extension("jinja2.ext.loopcontrols")
    environment.filters["tojson"] = lambda value, **options: json.dumps(value)
    environment.globals |= {"raise_exception": raise_template_error, "strftime_now": str}

    def create_renderer(name):
        file = zipfile.Path(wheel, f"trl/chat_templates/{name}.jinja")
        template = environment.from_string(file.read_text(encoding="utf-8"))

        async def render_chat(chat):
            """Render `chat` as llama.cpp does, which decodes the arguments of calls first."""
            for call in (c for message in chat["messages"] for c in message.get("tool_calls", ())):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            options = {"add_generation_prompt": True, "bos_token": "", "eos_token": "</s>"}
            prompt = template.render(chat | chat["chat_template_kwargs"] | options)
            return f"{prompt}\n</think>\n\n" if prompt.rstrip().endswith("<think>") else prompt

        return render_chat

    return create_renderer


@pytest.mark.parametrize(
    "name", ["llama3_1", "mistral_nemo", "gemma4", "glm4_7", "gptoss", "qwen2_5", "qwen3"]
)
async def test_any_history_is_rendered(create_renderer, name):
    render_chat = create_renderer(name)
    syntax = await detect_syntax(render_chat)
    calls = [ToolCall("weather", {"city": city}) for city in ("Oslo", "Lima")]
    turns = [
        UserTurn("A summary.", from_person=False),
        UserTurn("Compare them."),
        ModelTurn(Reply(tool_calls=calls)),
        ResultsTurn([CallResult(calls[0], "Snow"), CallResult(calls[1], "Haze")]),
        UserTurn("Be brief."),
    ]
    prompt = await render_chat(build_request_chat(Request(turns, tools=TOOLS), syntax, ""))
    assert (syntax.template_support, syntax.requires_alternation) == ("calls", "mistral" in name)
    expected_texts = "A summary.", "Compare them.", "Oslo", "Lima", "Snow", "Haze", "Be brief."
    assert [text for text in expected_texts if text not in prompt] == []


async def test_gpt_oss_can_begin_a_call_with_its_channel(create_renderer):
    syntax = await detect_syntax(create_renderer("gptoss"))
    backend = ScriptedBackend(0, "<|channel|>commentary", "weather", '{"city": "Oslo"}')
    reply = await backend.generate_reply(TOOLS, UserTurn("Go"), syntax=syntax)
    assert reply.tool_calls[0].arguments == {"city": "Oslo"}


async def test_closed_think_block_is_no_part_of_the_syntax(create_renderer):
    syntax = await detect_syntax(create_renderer("glm5_3"))
    assert (syntax.start, syntax.answer_start) == ("<tool_call>", "")


async def test_syntax_that_repeats_the_tool_name_is_not_used(create_renderer):
    assert (await detect_syntax(create_renderer("muse_glimmer"))).template_support == "none"
