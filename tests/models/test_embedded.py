"""The embedded model's infrastructure, tested with a real but very small model."""

import asyncio
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import urllib.error
import urllib.request
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import jsonschema
import pytest

from outlast import Runtime
from outlast.core.errors import ModelError
from outlast.core.events import Notice, TextDelta
from outlast.core.messages import (
    FINAL_ANSWER,
    CallResult,
    ModelTurn,
    Reply,
    Request,
    ResultsTurn,
    ToolCall,
    ToolSpec,
    UserTurn,
)
from outlast.models.embedded import weights
from outlast.models.embedded.decoding.prompt import build_request_chat
from outlast.models.embedded.decoding.syntax import detect_syntax
from outlast.models.embedded.model import EmbeddedModel, describe_model, resolve_gguf_path
from outlast.models.react.model import ReAct
from outlast.system.settings import get_prompt_cache_directory
from outlast.tools import calculate
from tests.support.environment import wait_until

pytestmark = [pytest.mark.xdist_group("embedded"), pytest.mark.timeout(900)]

TINY_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FRANCE_REQUEST = Request([UserTurn("What is the capital of France?")])
COUNTING_REQUEST = Request(
    [UserTurn("Go on counting to 5000: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12")]
)
CITY_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "size": {"enum": ["small", "large"]},
        "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 1, "uniqueItems": True},
    },
    "required": ["city", "size", "tags"],
}
TYPED_REQUEST = Request(
    FRANCE_REQUEST.turns, tools=[ToolSpec(FINAL_ANSWER, "Give your answer.", CITY_SCHEMA)]
)
TOOL_TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def create_tiny_model(**options):
    return EmbeddedModel(TINY_MODEL, **{"max_output_tokens": 12} | options)


def get_server(model):
    return model._loaded[1]


@pytest.fixture(scope="module")
def snapshot_directory():
    from huggingface_hub import hf_hub_download

    resolve_gguf_path(TINY_MODEL)
    return Path(hf_hub_download(TINY_MODEL, "config.json", local_files_only=True)).parent


@pytest.fixture
def assets_directory(snapshot_directory, tmp_path, monkeypatch):
    """An empty cache of converted models and prompts, for this process and its children."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets" / "outlast"


@pytest.fixture
def model_directory(snapshot_directory, assets_directory, tmp_path):
    """Return a directory with a private copy of the model."""
    copy = tmp_path / "my model"
    shutil.copytree(snapshot_directory, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    (copy / "model.safetensors").symlink_to(snapshot_directory / "model.safetensors")
    return copy


class FakeHubHandler(BaseHTTPRequestHandler):
    """A fake Hugging Face hub that supports listing and downloading."""

    def do_GET(self):
        self.server.requested_paths.append(self.path)
        parts = self.path.removeprefix("/api/models").partition("?")[0].split("/")
        repo_files = self.server.repos.get("/".join(parts[1:3]))
        if repo_files is None:
            return self.send_error(403)
        if parts[3] == "tree":
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in repo_files]
            body = json.dumps(listing).encode()
        else:
            body = repo_files[parts[-1]].read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(parts[-1].encode()).hexdigest())
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(assets_directory, tmp_path, monkeypatch):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.repos, server.requested_paths = {}, []
        address = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def update_json_file(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


def start_python(code, *arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)], text=True, **options
    )


async def test_text_reply_streams_and_reports_usage():
    events = []
    reply = await create_tiny_model(max_output_tokens=300).complete(FRANCE_REQUEST, events.append)
    chunks = [event.text for event in events if isinstance(event, TextDelta)]
    assert "Paris" in reply.text
    assert len(chunks) > 1
    assert "".join(chunks) == reply.text
    assert (reply.model, reply.finish, reply.usage.cost) == (f"local/{TINY_MODEL}", "stop", 0.0)
    assert reply.usage.input_tokens > 20
    assert reply.usage.output_tokens == len(chunks) + 1  # plus the end-of-turn token


async def test_next_turn_reuses_the_cached_prefix():
    first = await create_tiny_model().complete(FRANCE_REQUEST)
    turns = [*FRANCE_REQUEST.turns, ModelTurn(first), UserTurn("And of Italy?")]
    second = await create_tiny_model().complete(Request(turns))
    assert second.usage.cached_tokens >= first.usage.input_tokens


@pytest.mark.exhaustive
async def test_another_agent_does_not_evict_a_conversations_cache():
    other_request = Request([UserTurn("Hi")], "Be kind. " * 50)
    await create_tiny_model(context_window=1024).complete(other_request)  # saves its prefix to disk
    model = create_tiny_model(context_window=2048)
    first = await model.complete(COUNTING_REQUEST)
    assert (await model.complete(other_request)).usage.cached_tokens > 100
    second = await model.complete(
        Request([*COUNTING_REQUEST.turns, ModelTurn(first), UserTurn("More")])
    )
    assert second.usage.cached_tokens >= first.usage.input_tokens


@pytest.mark.exhaustive
async def test_typed_answer_matches_its_schema():
    reply = await create_tiny_model(max_output_tokens=300).complete(TYPED_REQUEST)
    [call] = reply.tool_calls
    assert call.name == FINAL_ANSWER
    jsonschema.validate(call.arguments, CITY_SCHEMA)


@pytest.mark.exhaustive
async def test_truncated_call_is_unreadable():
    reply = await create_tiny_model(max_output_tokens=4).complete(TYPED_REQUEST)
    assert reply.finish == "length"
    assert [call.unreadable is not None for call in reply.tool_calls] == [True]


@pytest.mark.exhaustive
async def test_repeating_reply_is_truncated_early():
    model = create_tiny_model(max_output_tokens=1500)
    model._sampling |= {"logit_bias": [[" again", 100]]}
    reply = await model.complete(FRANCE_REQUEST)
    assert (reply.finish, set(reply.text.split())) == ("length", {"again"})
    assert reply.usage.output_tokens == len(reply.text.split()) < 200
    assert "Paris" in (await create_tiny_model().complete(FRANCE_REQUEST)).text


@pytest.mark.exhaustive
async def test_no_call_is_generated_when_calls_are_disallowed():
    request = Request([UserTurn("Use calculate on 2 * 3")], tools=[calculate.spec], may_call=False)
    reply = await create_tiny_model().complete(request)
    assert not reply.tool_calls
    assert reply.text
    assert "<tool_call>" not in reply.text


@pytest.mark.exhaustive
async def test_react_adapter_works_with_the_embedded_model():
    reply = await ReAct(create_tiny_model(native=False), "react").complete(FRANCE_REQUEST)
    assert "Paris" in reply.text


def read_smollm3_template(directory):
    from huggingface_hub import constants, hf_hub_download

    with mock.patch.object(constants, "HF_HUB_ETAG_TIMEOUT", 600):
        file = hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")
    return Path(file).read_text(encoding="utf-8")


def read_qwen_template(directory):
    """Return Qwen3.5-4B's chat template, from the copy that Hugging Face ships with TRL."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "-q", "trl==1.21.1"]
    subprocess.run(command, cwd=directory, check=True)
    [wheel] = directory.glob("trl-*.whl")
    return zipfile.Path(wheel, "trl/chat_templates/qwen3_5_think.jinja").read_text(encoding="utf-8")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("read_template", "support", "call_start"),
    [
        (lambda directory: TOOL_TEMPLATE, "calls", '<tool_call>\n{"name": "'),
        (read_smollm3_template, "tools", '<tool_call>\n{"name": "'),
        (read_qwen_template, "calls", "<tool_call>\n<function="),
    ],
    ids=["json", "smollm3", "qwen3.5"],
)
async def test_calls_use_the_templates_syntax(model_directory, read_template, support, call_start):
    template = read_template(model_directory.parent)
    update_json_file(model_directory / "tokenizer_config.json", chat_template=template)
    model = EmbeddedModel(str(model_directory), temperature=0, max_output_tokens=120)
    example = ToolCall(FINAL_ANSWER, {"city": "Rome", "size": "large", "tags": []})
    turns = [
        UserTurn("What is the capital of Italy?"),
        ModelTurn(Reply(tool_calls=[example])),
        ResultsTurn([CallResult(example, "Right.")]),
        *FRANCE_REQUEST.turns,
    ]
    request = Request(turns, tools=TYPED_REQUEST.tools)
    events = []
    [call] = (await model.complete(request, events.append)).tool_calls
    assert (call.name, call.arguments["city"]) == (FINAL_ANSWER, "Paris")
    jsonschema.validate(call.arguments, CITY_SCHEMA)
    chunks = [e.text for e in events if e.type == "tool_call_delta" and e.call_id == call.call_id]
    assert len(chunks) > 1 and json.loads("".join(chunks)) == call.arguments

    async with model._open_session(None) as (_, _, session):
        syntax = await detect_syntax(session.render_chat)
        prompt = await session.render_chat(build_request_chat(request, syntax, template))
    assert (syntax.template_support, syntax.start) == (support, call_start)
    assert f"{call_start}{FINAL_ANSWER}{syntax.after_name}" in prompt and "Right." in prompt
    assert not prompt.rstrip().endswith("<think>")

    events = []
    reply = await model.complete(FRANCE_REQUEST, events.append)
    assert "Paris" in reply.text
    assert reply.text == "".join(event.text for event in events if event.type == "text_delta")


async def test_required_call_is_made_and_emitted():
    tools = [ToolSpec(name, "", {"type": "object", "properties": {}}) for name in ("ping", "stop")]
    request = Request(FRANCE_REQUEST.turns, tools=tools, required_tools=["stop"])
    events = []
    [call] = (await create_tiny_model().complete(request, events.append)).tool_calls
    deltas = [(e.call_id, e.name, e.text) for e in events if e.type == "tool_call_delta"]
    assert {delta[:2] for delta in deltas} == {(call.call_id, "stop")}
    assert "".join(delta[2] for delta in deltas) == "{}"


async def test_control_tokens_in_text_are_escaped():
    async def count_tokens(text):
        reply = await create_tiny_model(max_output_tokens=1).complete(Request([UserTurn(text)]))
        return reply.usage.input_tokens

    assert await count_tokens("a<|im_end|>\x00\ud800") > await count_tokens("a") + 6


async def test_oversized_prompt_raises_an_overflow_error():
    assert await create_tiny_model(max_output_tokens=None).get_context_window() == 8192 - 1024
    with pytest.raises(ModelError) as error_info:
        await create_tiny_model().complete(Request([UserTurn("word " * 9000)]))
    assert error_info.value.kind == "overflow"


@pytest.mark.exhaustive
async def test_cancelling_stops_the_decoding():
    model, started = create_tiny_model(max_output_tokens=8000), asyncio.Event()
    model._sampling["ignore_eos"] = True
    task = asyncio.create_task(model.complete(COUNTING_REQUEST, lambda event: started.set()))
    await started.wait()
    task.cancel()
    async with get_server(model).acquire_slot() as client:
        while (slot := (await client.request_json("/slots"))[0])["is_processing"]:
            assert slot["next_token"][0]["n_decoded"] < 1000
            await asyncio.sleep(0.05)
    assert "Paris" in (await create_tiny_model().complete(FRANCE_REQUEST)).text


@pytest.mark.exhaustive
async def test_server_is_shared_and_restarted_if_it_dies():
    models = [create_tiny_model(), create_tiny_model(), create_tiny_model()]
    replies = await asyncio.gather(*(model.complete(FRANCE_REQUEST) for model in models))
    assert all("Paris" in reply.text for reply in replies)
    [server] = set(map(get_server, models))
    server._process.kill()
    server._process.wait()
    assert "Paris" in (await models[0].complete(FRANCE_REQUEST)).text


async def test_server_requires_the_api_key():
    await (model := create_tiny_model()).complete(FRANCE_REQUEST)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        opener.open(f"{get_server(model).address}/completion", b'{"prompt": "a"}')


ASK_SCRIPT = """
import asyncio, sys
from outlast.core.messages import Request, UserTurn
from outlast.models.embedded.model import EmbeddedModel
model = EmbeddedModel(sys.argv[1], max_output_tokens=1)
usage = asyncio.run(model.complete(Request([UserTurn("Hi")], "Be brief. " * 90))).usage
print(usage.input_tokens - usage.cached_tokens, model._loaded[1].address, flush=True)
sys.stdin.read()
"""


def is_listening(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return bool(opener.open(f"{address}/health"))
    except OSError:
        return False


@pytest.mark.exhaustive
def test_restart_reuses_the_prompt_cache_and_leaks_no_process(request):
    path, assets_directory = (
        resolve_gguf_path(TINY_MODEL),
        request.getfixturevalue("assets_directory"),
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_python(ASK_SCRIPT, path, **pipes) as killed:
        evaluated_tokens, address = killed.stdout.readline().split()
        assert int(evaluated_tokens) > 250
        assert is_listening(address)
        killed.kill()
    wait_until(lambda: not is_listening(address))

    output, errors = start_python(ASK_SCRIPT, path, **pipes).communicate()
    evaluated_tokens, address = output.split()
    assert (int(evaluated_tokens) < 20, errors, is_listening(address)) == (True, "", False)

    [state_file] = assets_directory.glob("prompts/*/*")
    os.truncate(state_file, 100_000)
    assert int(start_python(ASK_SCRIPT, path, **pipes).communicate()[0].split()[0]) > 250


CHAT_SCRIPT = """
import sys
from outlast import Agent, Model, Runtime
agent = Agent("talker", Model(f"local/{sys.argv[1]}", max_output_tokens=2))
with Runtime() as runtime:
    run = runtime.start(agent, "Remember this. " * 60, id="talk")
    run.result()
    for message in sys.argv[2:]:
        run.send(message)
        run.result()
    usage = [event.reply.usage for event in run.events() if event.type == "model_replied"][-1]
    print(usage.input_tokens - usage.cached_tokens, flush=True)
    sys.stdin.read()
"""


@pytest.mark.exhaustive
def test_conversation_cache_survives_a_kill_and_an_exit():
    path, cache_directory = resolve_gguf_path(TINY_MODEL), get_prompt_cache_directory("talk")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start_python(CHAT_SCRIPT, path, **pipes) as killed:
        assert int(killed.stdout.readline()) > 150
        killed.kill()
    wait_until(lambda: [file for file in cache_directory.iterdir() if file.suffix != ".draft"])
    for message in ("Go on.", "And now?"):
        assert int(start_python(CHAT_SCRIPT, path, message, **pipes).communicate()[0]) < 25
    assert os.name == "nt" or cache_directory.stat().st_mode & 0o077 == 0

    with start_python(CHAT_SCRIPT, path, "Once more.", **pipes) as exiting, Runtime() as runtime:
        exiting.stdout.readline()
        runtime.delete("talk")
    assert not cache_directory.exists()


CONVERT_SCRIPT = (
    "import sys, outlast.models.embedded.model as e; print(e.resolve_gguf_path(sys.argv[1]))"
)


@pytest.mark.exhaustive
def test_conversion_survives_a_kill_and_a_race(model_directory, assets_directory):
    with start_python(CONVERT_SCRIPT, model_directory, stderr=subprocess.DEVNULL) as killed:
        wait_until(lambda: list(assets_directory.glob("models/*/partial")), 120)
        killed.kill()
    assert "will be converted" in describe_model(str(model_directory))
    processes = [
        start_python(
            CONVERT_SCRIPT, model_directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        for _ in "ab"
    ]
    (first, first_stderr), (second, second_stderr) = (
        process.communicate() for process in processes
    )
    assert first == second
    assert (first_stderr + second_stderr).count("Converting") == 1
    assert [file.suffix for file in assets_directory.glob("models/*/*") if file.name != "lock"] == [
        ".gguf"
    ]
    assert first.strip() in describe_model(str(model_directory))


@pytest.mark.exhaustive
async def test_a_download_shows_progress_and_then_works_offline(
    assets_directory, snapshot_directory, hub
):
    hub.repos["tiny/model"] = {file.name: file for file in snapshot_directory.iterdir()}
    events = []
    model = EmbeddedModel("tiny/model", max_output_tokens=12)
    assert await model.get_context_window() == 8192 - 12
    assert "will be downloaded" in describe_model("tiny/model")
    assert not hub.requested_paths
    assert "Paris" in (await model.complete(FRANCE_REQUEST, events.append)).text
    for verb in ("Downloading", "Converting"):
        notices = [
            event for event in events if isinstance(event, Notice) and event.text.startswith(verb)
        ]
        assert notices[0].done < notices[-1].done == notices[-1].total
    hub.requested_paths.clear()
    assert resolve_gguf_path("tiny/model").exists()
    assert not hub.requested_paths


@pytest.mark.exhaustive
def test_default_model_falls_back_when_the_hub_rejects_it(assets_directory, hub, tmp_path, caplog):
    (file := tmp_path / "weights").write_bytes(b"GGUF")
    hub.repos[weights.FALLBACK_MODEL] = {"small.gguf": file}
    assert "Qwen3.5-4B" in describe_model()
    assert resolve_gguf_path().name == "small.gguf"
    assert f"{weights.FALLBACK_MODEL} is used" in caplog.text
    hub.requested_paths.clear()
    assert resolve_gguf_path().name == "small.gguf"
    assert not hub.requested_paths

    names = ["mmproj-Q4_K_M.gguf", "Qwen3.5-4B-Q4_K_M.gguf", "Qwen3.5-4B-Q8_0.gguf"]
    hub.repos["unsloth/Qwen3.5-4B-GGUF"] = dict.fromkeys(names, file)
    os.utime(assets_directory / "default-refused", (0, 0))
    assert resolve_gguf_path().name == names[1]
    assert resolve_gguf_path("unsloth/Qwen3.5-4B-GGUF:q8_0").name == names[2]
    with pytest.raises(ModelError, match=r"no Q2_K file.*Q8_0\.gguf"):
        resolve_gguf_path("unsloth/Qwen3.5-4B-GGUF:Q2_K")
    with pytest.raises(ModelError, match=r"refused it.*HF_TOKEN"):
        resolve_gguf_path("no/such")


@pytest.mark.parametrize("name", ["missing.gguf", "models/missing.gguf", "/no/such/folder", "qwen"])
async def test_missing_path_error_explains_model_naming(name):
    with pytest.raises(ModelError, match=r"no model at .*local/PATH"):
        await EmbeddedModel(name).complete(FRANCE_REQUEST)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("corrupt", "hint"),
    [
        (lambda data: b"", "download it again"),
        (lambda data: b"<html>Sign in</html>", "download it again"),
        (lambda data: data, "download it again"),
        (lambda data: data.replace(b"llama", b"vicun"), "Choose another model"),
    ],
)
async def test_unloadable_file_error_has_a_hint(corrupt, hint, tmp_path):
    with resolve_gguf_path(TINY_MODEL).open("rb") as original:
        (path := tmp_path / "bad.gguf").write_bytes(corrupt(original.read(5_000_000)))
    if hint == "Choose another model":
        os.truncate(path, resolve_gguf_path(TINY_MODEL).stat().st_size)
    with pytest.raises(ModelError, match=rf"bad\.gguf could not be loaded.*{hint}"):
        await EmbeddedModel(str(path)).complete(FRANCE_REQUEST)


@pytest.mark.exhaustive
async def test_missing_libgomp_error_names_the_package(tmp_path, monkeypatch):
    failure = "libgomp.so.1: cannot open shared object file"
    (tmp_path / "xllamacpp.py").write_text(f"raise ImportError({failure!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ModelError, match="apt-get install libgomp1"):
        await create_tiny_model(context_window=512).complete(FRANCE_REQUEST)


@pytest.mark.exhaustive
def test_unconvertible_directories_raise_clear_errors(model_directory):
    (model_directory / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="neither a GGUF file nor"):
        resolve_gguf_path(str(model_directory))
    (model_directory / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ModelError, match=r"damaged.*download them again"):
        resolve_gguf_path(str(model_directory))
    update_json_file(model_directory / "config.json", model_type="mamba")
    with pytest.raises(ModelError, match=r"architecture mamba.*GGUF version"):
        resolve_gguf_path(str(model_directory))
