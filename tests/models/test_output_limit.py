"""A default output limit that a gateway rejects is lowered. An explicit limit is not."""

import pytest

from outlast.core.errors import ModelError
from tests.models.samples import SPECS, build_response
from tests.models.server import build_error_response

CREDIT_MESSAGE = "This request requires more credits, or fewer max_tokens. You can only afford {}."
ERROR_RESPONSES = [
    build_error_response(400, "The maximum tokens you requested exceeds the model limit of 32768."),
    build_error_response(
        400, "It has a maxOutputTokens value of 64000 but the supported range is 1 to 32769."
    ),
    build_error_response(402, CREDIT_MESSAGE.format(32_000)),
]


@pytest.mark.parametrize("response", ERROR_RESPONSES)
async def test_a_rejected_default_limit_is_lowered(server, response):
    server.set_responses(response, build_response("anthropic"))
    assert (await server.create_model("anthropic/claude-sonnet-5-6").ask("Hi")).text == "Sunny."
    assert [request.json["max_tokens"] for request in server.requests] == [64_000, 32_000]


@pytest.mark.parametrize("response", ERROR_RESPONSES)
async def test_an_explicit_limit_is_not_lowered(server, response):
    server.set_responses(response)
    with pytest.raises(ModelError):
        await server.create_model("anthropic/m", max_output_tokens=64_000).ask("Hi")
    assert len(server.requests) == 1


async def test_a_credit_limit_applies_to_one_request(server):
    server.set_responses(
        build_error_response(402, CREDIT_MESSAGE.format(30_000)), build_response("chat")
    )
    model = server.create_model()
    await model.ask("Hi")
    await model.ask("Hi")
    assert [request.json.get("max_tokens") for request in server.requests] == [None, 30_000, None]


@pytest.mark.parametrize("wire_format", ["chat", "anthropic"])
async def test_nearly_exhausted_credit_raises_a_billing_error(server, wire_format):
    server.set_responses(build_error_response(402, CREDIT_MESSAGE.format(300)))
    with pytest.raises(ModelError) as raised:
        await server.create_model(SPECS[wire_format]).ask("Hi")
    assert (raised.value.kind, len(server.requests)) == ("billing", 1)
