"""Model construction, endpoints, API keys and costs."""

import json
import logging
import socket
import ssl
import subprocess
import sys
import traceback

import pytest
import trustme
from aiohttp import web

from outlast.core.errors import ModelError, UsageError
from outlast.models import Model, choose_model, configured_keys, model_from_settings
from outlast.models.providers import PROVIDERS, get_default_context_window
from tests.models.samples import (
    SPECS,
    build_chat_payload,
    build_follow_up,
    build_question,
    build_response,
)
from tests.models.server import (
    FakeServer,
    build_error_response,
    build_json_lines_response,
    build_json_response,
)

KEY = "sk-test-0123456789abcdef"


def resolve_route(model):
    """Return the URL and headers of a model's requests, without sending one."""
    session = model._inner._get_session()
    endpoint, encoder = session.endpoint, session.encoder
    return str(endpoint.build_url(encoder.get_path(False))), endpoint.build_headers("run 1")


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        ("gpt-5", {}, "provider/name, with one of: anthropic, azure,"),
        ("openai/", {}, "has no model name"),
        ("", {}, "spec"),
        ("openai/m", {"protocol": "xml"}, "'native', 'react' or 'react-line'"),
        ("openai/m", {"base_url": "localhost:8000"}, "base_url is not an address"),
        ("openai/m", {"base_url": "http://host:port"}, "base_url is not an address"),
        ("local", {"base_url": "http://localhost:8000"}, "use openai-chat/NAME"),
        ("openai/m", {"retries": -1}, "retries"),
        ("openai/m", {"top_p": 0.9}, r"no setting 'top_p'. A .*extra_body=\{'top_p'"),
        ("openai/m", {"max_tokens": 9}, "Did you mean max_output_tokens"),
        ("openai/m", {"context_window": "8k"}, "context_window"),
        ("openai/m", {"temperature": float("nan")}, "temperature"),
        ("openai/m", {"extra_body": {"a": object()}}, "Invalid model setting"),
        ("openai/m", {"headers": {"X-A": "a\r\nB: b"}}, "line break"),
    ],
)
def test_an_invalid_setting_raises_immediately(spec, settings, message):
    with pytest.raises(UsageError, match=message):
        Model(spec, **settings)


def test_constructing_a_model_loads_no_heavy_library():
    code = (
        "import sys; from outlast.models import Model; Model('openai/m'); Model('local')\n"
        "assert not {'aiohttp', 'genai_prices', 'pydantic', 'xllamacpp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_ask_offers_plain_functions_and_reuses_its_connection(server):
    def weather(city: str) -> str:
        """The weather."""

    server.set_responses(
        build_response("chat", "", [("a", "weather", {"city": "Oslo"})], streamed=True)
    )
    model = server.create_model("huggingface/org/name:cheapest", headers={"X-Title": "app"})
    for _ in range(2):
        [call] = (await model.ask("Weather?", [weather])).tool_calls
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})
    first, second = server.requests
    assert (first.path, first.headers["X-Title"]) == ("/v1/chat/completions", "app")
    assert (first.json["model"], first.port) == ("org/name:cheapest", second.port)
    assert first.json["tools"][0]["function"]["description"] == "The weather."


@pytest.mark.parametrize(
    ("spec", "url", "header"),
    [
        ("openai/m", "https://api.openai.com/v1/responses", "Authorization"),
        ("anthropic/m", "https://api.anthropic.com/v1/messages", "x-api-key"),
        (
            "gemini/m",
            "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent",
            "x-goog-api-key",
        ),
        ("groq/m", "https://api.groq.com/openai/v1/chat/completions", "Authorization"),
        ("azure/m", "https://mine.example/openai/v1/responses", "api-key"),
    ],
)
async def test_a_provider_has_its_address_and_key(server, monkeypatch, spec, url, header):
    monkeypatch.setenv(PROVIDERS[spec.split("/")[0]].key_variables[0], KEY)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.example/")
    actual_url, headers = resolve_route(Model(spec))
    assert actual_url == url and headers[header].removeprefix("Bearer ") == KEY


async def test_a_missing_key_is_named_when_a_request_is_made(server):
    model = Model("anthropic/m")
    assert await model.get_context_window()
    with pytest.raises(ModelError, match="ANTHROPIC_API_KEY is not set") as raised:
        await model.ask("Hi")
    assert raised.value.kind == "auth" and not server.requests


async def test_a_corrected_key_is_used_by_the_next_request(server, monkeypatch, home):
    server.set_responses(build_response("chat"))
    model = server.create_model("groq/m")
    await model.ask("Hi")
    (home / ".env").write_text(f"GROQ_API_KEY={KEY}\n")
    await model.ask("Hi")
    assert [r.headers.get("Authorization") for r in server.requests] == [None, f"Bearer {KEY}"]
    monkeypatch.setenv("GROQ_API_KEY", f"{KEY}\u200b")
    with pytest.raises(ModelError, match="GROQ_API_KEY contains an invalid character"):
        await model.ask("Hi")


async def test_hugging_face_uses_the_token_that_its_login_saved(server, home):
    (home / "token").write_text(f"\ufeff{KEY}\r\n", encoding="utf-8")
    assert resolve_route(Model("huggingface/org/m"))[1]["Authorization"] == f"Bearer {KEY}"


async def test_a_providers_key_goes_only_where_the_user_paired_it(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OUTLAST_BASE_URL", server.url)
    explicit_keys = [
        {"api_key": "its-own-key-123"},
        {"headers": {"authorization": "its-own-key-123"}},
    ]
    rebuilt = [
        Model(**server.create_model("openai/m", **key_settings).settings())
        for key_settings in explicit_keys
    ]
    for unpaired in (server.create_model(), Model("openai-chat/m"), *rebuilt):
        assert "Authorization" not in resolve_route(unpaired)[1]
    official = Model("openai-chat/m", base_url="https://api.openai.com/v1")
    for paired in (
        server.create_model("openai/m"),
        server.create_model(api_key_env="OPENAI_API_KEY"),
        official,
    ):
        assert resolve_route(paired)[1]["Authorization"] == f"Bearer {KEY}"


async def test_the_default_address_has_a_separate_key(server, monkeypatch):
    monkeypatch.setenv("OUTLAST_BASE_URL", server.url)
    monkeypatch.setenv("OUTLAST_API_KEY", KEY)
    rebuilt = Model(**model_from_settings("openai-chat/m").settings())
    assert resolve_route(rebuilt)[1]["Authorization"] == f"Bearer {KEY}"
    assert (
        "Authorization" not in resolve_route(Model("openai-chat/m", base_url=f"{server.url}2"))[1]
    )


async def test_credentials_are_sent_and_are_redacted_everywhere(server, caplog, quick_retries):
    secrets = [f"{name}-0123456789" for name in ("key", "header", "password", "query")]
    url = server.url.replace("//", f"//me:{secrets[2]}@") + f"?api-version=1&code={secrets[3]}"
    headers = {"X-Gate-Token": f"Bearer {secrets[1]}", "X-Title": "app"}
    model = Model("anthropic/m", base_url=url, api_key=secrets[0], headers=headers, retries=1)
    server.set_responses(
        lambda r: build_error_response(500, f"{r.target} {list(r.headers.values())} {secrets[2]}")
    )
    live_events = []
    with caplog.at_level(logging.DEBUG, "outlast"), pytest.raises(ModelError) as raised:
        await model.complete(build_question(), live_events.append)
    outputs = [
        traceback.format_exception(raised.value),
        caplog.text,
        model,
        model.settings(),
        live_events,
    ]
    assert "0123456789" not in repr([outputs, vars(model)])
    sent = server.requests[0]
    assert sent.target == f"/v1/messages?api-version=1&code={secrets[3]}"
    assert sent.headers["Authorization"].startswith("Basic ")
    assert model.settings()["headers"] == {"X-Title": "app"}


def test_a_key_among_the_providers_settings_is_masked():
    model = Model("openai/m", extra_body={"source": {"api_key": "search-key-0123456789"}})
    assert "0123456789" not in repr(model)


def test_settings_are_json_and_contain_only_explicit_values():
    assert Model("openai/m").settings() == {"spec": "openai/m"}
    options = {"protocol": "react", "stream": False, "retries": 0, "extra_body": {"seed": 1}}
    settings = json.loads(json.dumps(Model("openai/m", **options).settings()))
    assert Model(**settings).settings() == {"spec": "openai/m", **options}


@pytest.mark.parametrize("wire_format", SPECS)
async def test_render_returns_the_body_that_is_sent(server, wire_format):
    server.set_responses(build_response(wire_format))
    await server.create_model(SPECS[wire_format]).complete(build_question(), [].append)
    assert Model(SPECS[wire_format]).render(build_question()) == server.requests[0].body
    assert Model("local").render(build_question()) is None


async def test_a_redirect_is_not_followed(server):
    server.set_responses(
        build_json_response(b"", 302, Location="http://me:word@[broken?sig=secret")
    )
    with pytest.raises(ModelError, match=r"redirect to 'http://\[broken'"):
        await server.create_model().ask("Hi")
    async with FakeServer() as redirect_target:
        server.set_responses(
            build_json_response(b"", 307, Location=f"{redirect_target.url}/messages")
        )
        with pytest.raises(ModelError, match="Set base_url to the new address"):
            await server.create_model("anthropic/m", api_key=KEY).ask("Hi")
        assert not redirect_target.requests


async def test_a_socks_proxy_is_rejected_with_the_hint(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.origin.replace("http", "socks5"))
    with pytest.raises(ModelError, match=r"socks5 proxy can't be used.*HTTP_PROXY"):
        await Model("openai-chat/m", base_url="http://model.example/v1").ask("Hi")


async def test_proxy_variables_are_honoured_except_for_loopback(server, monkeypatch):
    async with FakeServer() as proxy:
        proxy.set_responses(build_response("chat"))
        server.set_responses(build_response("chat"))
        monkeypatch.setenv("HTTP_PROXY", proxy.origin.replace("//", "//me:word@"))
        await Model("openai-chat/m", base_url="http://model.example/v1").ask("Hi")
        await server.create_model().ask("Hi")
        [proxied_request] = proxy.requests
        assert (
            proxied_request.headers["Host"] == "model.example"
            and "Proxy-Authorization" in proxied_request.headers
        )
    monkeypatch.setenv("NO_PROXY", ".example")
    model = Model("openai-chat/m", base_url="http://model.example/v1")
    assert model._inner._get_session().endpoint.proxy is None


async def test_an_untrusted_certificate_fails_immediately_with_the_hint():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    runner = web.AppRunner(web.Application())
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    try:
        with pytest.raises(ModelError, match="SSL_CERT_FILE") as raised:
            await Model("vllm/m", base_url=f"https://127.0.0.1:{runner.addresses[0][1]}").ask("Hi")
    finally:
        await runner.cleanup()
    assert "tried" not in str(raised.value)


async def test_helicone_needs_an_opt_in_and_groups_by_run(server, monkeypatch):
    monkeypatch.setenv("HELICONE_API_KEY", KEY)
    assert "helicone" not in str(resolve_route(Model("openai/m", api_key="k"))).lower()
    monkeypatch.setenv("OUTLAST_HELICONE", "1")
    assert (
        resolve_route(Model("openai/m", api_key="k"))[0] == "https://oai.helicone.ai/v1/responses"
    )
    url, headers = resolve_route(Model("groq/m", api_key="k"))
    assert url == "https://gateway.helicone.ai/openai/v1/chat/completions"
    assert headers["Helicone-Target-Url"] == "https://api.groq.com"
    assert "Helicone-Auth" not in resolve_route(server.create_model())[1]

    server.set_responses(build_response("chat"))
    await server.create_model(helicone=True).complete(build_question(run_id="run-1"))
    headers = server.requests[0].headers
    assert (headers["Helicone-Auth"], headers["Helicone-Session-Id"]) == (f"Bearer {KEY}", "run-1")


async def test_cost_is_priced_stated_free_or_unknown(server):
    async def get_cost(spec, response):
        server.set_responses(response)
        return (await server.create_model(spec).ask("Hi")).usage.cost

    counts = {"input_tokens": 1000, "cache_read_input_tokens": 10_000, "output_tokens": 100}
    cached = {"type": "message", "content": [], "usage": counts}
    # $1 a million in, a tenth of that from the cache, and $5 a million out.
    assert await get_cost("anthropic/claude-haiku-4-5", cached) == pytest.approx(0.0025)
    assert await get_cost("openrouter/any", build_chat_payload("A", usage={"cost": 0.5})) == 0.5
    assert await get_cost("vllm/m", build_response("chat")) == 0
    assert await get_cost("anthropic/unheard-of", build_response("anthropic")) is None
    assert await get_cost("openai-chat/gpt-4o", build_response("chat")) == pytest.approx(0.00035)
    assert (
        await get_cost("openai-chat/gpt-oss-120b", build_response("chat")) is None
    )  # anyone may host it
    assert await get_cost("openai/gpt-4o", {"output": []}) is None


@pytest.mark.parametrize(
    "provider_config",
    [h for h in PROVIDERS.values() if h.default],
    ids=lambda h: h.price_provider_id,
)
def test_each_default_model_has_a_price_and_a_context_window_that_is_not_overstated(
    provider_config,
):
    from genai_prices import Usage, calc_price

    price = calc_price(
        Usage(input_tokens=1),
        provider_config.default,
        provider_id=provider_config.price_provider_id,
    )
    assert price.total_price > 0
    assert get_default_context_window(provider_config.default) <= (
        price.model.context_window or 128_000
    )


async def test_the_context_window_reserves_tokens_for_the_reply(server):
    assert await Model("anthropic/claude-haiku-4-5").get_context_window() == 192_000
    assert await server.create_model(context_window=8000).get_context_window() == 7000
    assert (
        await server.create_model(context_window=8000, max_output_tokens=2000).get_context_window()
        == 6000
    )
    assert not server.requests


@pytest.mark.parametrize(
    ("provider", "path", "metadata"),
    [
        ("llamacpp", "/props", {"default_generation_settings": {"n_ctx": 8000}}),
        ("vllm", "/v1/models", {"data": [{"id": "m", "max_model_len": 8000}]}),
        ("lmstudio", "/api/v0/models/m", {"loaded_context_length": 8000}),
    ],
)
async def test_a_self_hosted_server_is_asked_for_its_context_window(
    server, provider, path, metadata
):
    assert await server.create_model(f"{provider}/m").get_context_window() == 120_000
    server.routes[path] = metadata
    assert await server.create_model(f"{provider}/m").get_context_window() == 7000


def build_model_info(window, *capabilities):
    metadata = {"general.architecture": "a", "a.context_length": window}
    return {"model_info": metadata, "capabilities": capabilities}


async def test_ollama_gets_a_context_window_that_grows_with_the_run(server):
    server.routes["/api/show"] = build_model_info(40_000)
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    lines = [
        {"message": {"thinking": "Hm."}, "done": False},
        {"message": {"content": "So.", "tool_calls": [call, call]}, "done": False},
        {"message": {}, "done": True, "prompt_eval_count": 9, "eval_count": 2},
    ]
    server.set_responses(build_json_lines_response(*lines))
    model = Model("ollama/m")
    for size in (10, 40_000, 10, 100_000):
        reply = await model.complete(build_question("a" * size), [].append)
    assert (reply.text, reply.reasoning, reply.usage.total_tokens) == ("So.", "Hm.", 11)
    assert [call.arguments for call in reply.tool_calls] == [{"city": "Oslo"}] * 2
    assert [r.json["options"]["num_ctx"] for r in server.requests] == [16384, 32768, 32768, 40000]
    assert (server.requests[0].path, server.last_json["truncate"]) == ("/api/chat", False)
    assert await model.get_context_window() == 35_000


async def test_ollama_behind_a_proxy_with_only_v1_still_answers(server, caplog):
    server.routes["/v1/chat/completions"] = build_response("chat")
    assert (await server.create_model("ollama/m").ask("Hi")).text == "Sunny."
    assert "OLLAMA_CONTEXT_LENGTH" in caplog.text


async def test_a_gateway_for_openai_may_have_only_chat_completions(server):
    server.routes["/v1/chat/completions"] = build_response("chat")
    model = server.create_model("openai/m")
    assert [(await model.ask("Hi")).text for _ in range(2)] == ["Sunny."] * 2
    assert [request.path for request in server.requests] == ["/v1/responses"]


@pytest.mark.parametrize("spec", ["openai/m", "ollama/m"])
async def test_a_gateway_gets_a_resumed_history_in_its_own_format(server, spec):
    server.routes["/v1/responses"] = server.routes["/api/chat"] = build_json_response(
        b"Not found", 404
    )
    server.set_responses(build_response("chat", calls=[("call_1", "weather", {"city": "Oslo"})]))
    reply = await server.create_model().complete(build_question())
    await server.create_model().complete(build_follow_up(reply))
    expected = server.last_json["messages"]
    await server.create_model(spec, context_window=8000).complete(build_follow_up(reply))
    assert server.last_json["messages"] == expected


async def test_a_model_that_ollama_lacks_names_the_command(server):
    server.set_responses(build_json_response({"error": "model 'm' not found"}, 404))
    for operation in (Model("ollama/m").ask("Hi"), Model("ollama/m").check()):
        with pytest.raises(ModelError, match="ollama pull m"):
            await operation


@pytest.mark.parametrize(
    ("value", "origin"),
    [
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8", "http://127.0.0.1:8"),
        ("https://a.example/", "https://a.example"),
    ],
)
def test_the_ollama_host_variable_is_parsed_as_in_ollama(monkeypatch, value, origin):
    monkeypatch.setenv("OLLAMA_HOST", value)
    assert resolve_route(Model("ollama/m"))[0] == f"{origin}/api/chat"


@pytest.mark.parametrize("wire_format", SPECS)
async def test_check_spends_no_tokens_and_detects_an_invalid_key(server, wire_format):
    server.set_responses(
        {"data": []}, build_json_response(b"", 404), build_error_response(401, "No.")
    )
    model = server.create_model(SPECS[wire_format])
    await model.check()
    await model.check()
    with pytest.raises(ModelError, match="Check the key"):
        await model.check()
    assert {(request.method, request.path) for request in server.requests} == {
        ("GET", "/v1/models")
    }


async def test_the_model_is_chosen_in_order(server, monkeypatch):
    async def get_choice():
        model, line = await choose_model()
        return model.settings(), line

    monkeypatch.setenv("HF_TOKEN", KEY)
    with socket.socket() as reserved, monkeypatch.context() as patch:
        reserved.bind(("127.0.0.1", 0))
        patch.setenv("OLLAMA_HOST", f"127.0.0.1:{reserved.getsockname()[1]}")
        assert (await get_choice())[0] == {"spec": "local"}

    models = {
        "big:cloud": ["tools"],
        "embed": ["embedding"],
        "old": ["completion"],
        "new": ["tools"],
    }
    server.routes["/api/tags"] = {"models": [{"name": name} for name in models]}
    server.routes["/api/show"] = lambda request: build_model_info(1, *models[request.json["model"]])
    assert await get_choice() == (
        {"spec": "ollama/new"},
        "Using ollama/new, since Ollama is running.",
    )

    monkeypatch.setenv("GROQ_API_KEY", KEY)
    monkeypatch.setenv("OUTLAST_BASE_URL", server.url)
    settings, line = await get_choice()
    assert settings == {"spec": "groq/openai/gpt-oss-120b"} and "GROQ_API_KEY is set" in line
    assert configured_keys() == ["GROQ_API_KEY", "HF_TOKEN"]

    monkeypatch.setenv("OUTLAST_MODEL", "anthropic/m")
    assert (await get_choice())[0] == {"spec": "anthropic/m", "base_url": server.url}
    assert model_from_settings("local").settings() == {"spec": "local"}
