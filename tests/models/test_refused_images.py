"""An image that a provider rejects is replaced by a note, and the run continues."""

from base64 import b64encode

import pytest

from outlast import Agent, AsyncRuntime
from outlast.core.errors import ModelError
from outlast.core.events import ModelReplied, Notice
from outlast.core.messages import Image, ModelTurn, Reply, Request, UserTurn
from tests.models.samples import SPECS, build_response
from tests.models.server import build_error_response

pytestmark = pytest.mark.usefixtures("quick_retries")

NOTE = b"An image was omitted"
BAD, FIRST, SECOND, THIRD = (Image(b"\x89PNG image number %d" % index) for index in range(4))
ERROR_RESPONSES = {
    "anthropic": build_error_response(
        400, "messages.0.content.0: image dimensions exceed max allowed size"
    ),
    "responses": build_error_response(
        400, "The image data you provided does not represent a valid image."
    ),
    "chat": build_error_response(
        400, "You uploaded an unsupported image.", code="image_parse_error"
    ),
    "gemini": build_error_response(400, "Unable to process input image. Please retry."),
    "ollama": build_error_response(500, "failed to process inputs: image: unknown format"),
}


def find_images(request, images=(BAD, FIRST, SECOND, THIRD)):
    return [image for image in images if b64encode(image.data) in request.body]


def reject_bad_image(wire_format):
    return lambda request: (
        ERROR_RESPONSES[wire_format] if BAD in find_images(request) else build_response(wire_format)
    )


def build_request(*turns):
    return Request(turns, requires_latest_images=False)


@pytest.mark.parametrize("wire_format", ERROR_RESPONSES)
async def test_only_the_rejected_image_is_replaced_and_stays_so_after_a_restart(
    server, tmp_path, wire_format
):
    def create_agent():
        return Agent(
            "a",
            model=server.create_model(SPECS.get(wire_format, "ollama/m"), context_window=50_000),
        )

    server.set_responses(reject_bad_image(wire_format))
    async with AsyncRuntime(tmp_path / "journal.db") as runtime:
        run = await runtime.start(create_agent(), "Look.", images=[FIRST, BAD, SECOND], id="r")
        events = [event async for event in run.events()]
        assert (await run.result()).output == "Sunny."
    [notice] = [event for event in events if isinstance(event, Notice)]
    [replied] = [event for event in events if isinstance(event, ModelReplied)]
    assert "without 1 image" in notice.text and "image was omitted" in str(replied)
    accepted = server.requests[-1]
    assert find_images(accepted) == [FIRST, SECOND] and accepted.body.count(NOTE) == 1

    server.requests.clear()
    async with AsyncRuntime(tmp_path / "journal.db") as runtime:
        run = await runtime.get("r", agent=create_agent())
        await run.send("And this?", images=[THIRD])
        assert (await run.result()).status == "completed"
    [request] = server.requests
    assert find_images(request) == [FIRST, SECOND, THIRD]
    assert request.body.startswith(accepted.body.removesuffix(b"]}"))


@pytest.mark.parametrize("protocol", ["native", "react"])
async def test_a_tools_rejected_image_costs_one_rejection(server, tmp_path, protocol):
    def take_screenshot() -> Image:
        """Take a screenshot."""
        return BAD

    def respond(request):
        if BAD in find_images(request):
            return ERROR_RESPONSES["chat"]
        calls = [("", "take_screenshot", {})] * (request.body.count(NOTE) < 3)
        return build_response("chat", "Done.", calls)

    server.set_responses(respond)
    agent = Agent("a", model=server.create_model(protocol=protocol), tools=[take_screenshot])
    async with AsyncRuntime(tmp_path / "journal.db") as runtime:
        assert (await runtime.run(agent, "Look.")).output == "Done."
    assert [len(find_images(request)) for request in server.requests] == [0, 1, 0, 0, 0]


async def test_a_fallback_that_accepts_the_image_gets_it(server, tmp_path):
    text_only = build_error_response(400, "image input is not supported")
    server.set_responses(
        lambda r: text_only if r.json["model"] == "text" else build_response("chat")
    )
    models = [server.create_model("openai-chat/text"), server.create_model("openai-chat/vision")]
    async with AsyncRuntime(tmp_path / "journal.db") as runtime:
        await runtime.run(Agent("a", model=models), "Look.", images=[FIRST])
    assert [find_images(request) for request in server.requests] == [[FIRST], [FIRST]]


async def test_another_model_gets_the_image_again(server, tmp_path):
    server.set_responses(ERROR_RESPONSES["chat"], build_response("chat"))
    async with AsyncRuntime(tmp_path / "journal.db") as runtime:
        run = await runtime.start(Agent("a", model=server.create_model()), "Look.", images=[BAD])
        await run.result()
        fork = await run.fork(1, message="Again.", model=server.create_model("openai-chat/other"))
        await fork.result()
    assert [find_images(request) for request in server.requests] == [[BAD], [], [BAD]]


@pytest.mark.parametrize("retries", [None, 0])
@pytest.mark.parametrize(
    "response",
    [
        build_error_response(500, "Error processing your image."),
        build_error_response(400, "Provider error"),
    ],
)
async def test_a_transient_error_omits_no_image(server, response, retries):
    server.set_responses(response, response, build_response("chat"))
    reply = await server.create_model(retries=retries).complete(
        build_request(UserTurn("A", [FIRST]))
    )
    assert not reply.omitted_images
    assert [find_images(request) for request in server.requests] == [[FIRST]] * 3


@pytest.mark.parametrize("message", ["Connection reset for llama-vision", "Image service is down"])
async def test_an_outage_omits_no_image(server, message):
    server.set_responses(
        *[build_error_response(500, message)] * (3 if "vision" in message else 6),
        build_response("chat"),
    )
    model = server.create_model("openai-chat/llama-vision")
    reply = await model.complete(build_request(UserTurn("A", [FIRST])))
    assert not reply.omitted_images and find_images(server.requests[-1]) == [FIRST]


@pytest.mark.parametrize("message", ["Provider returned error", "Invalid base64 data"])
async def test_an_error_without_an_image_keyword_omits_only_the_rejected_image(server, message):
    server.set_responses(
        lambda r: (
            build_error_response(400, message) if BAD in find_images(r) else build_response("chat")
        )
    )
    reply = await server.create_model().complete(build_request(UserTurn("A", [FIRST, BAD, SECOND])))
    assert len(reply.omitted_images) == 1 and find_images(server.requests[-1]) == [FIRST, SECOND]


async def test_an_old_rejected_image_does_not_remove_the_new_one(server):
    server.set_responses(reject_bad_image("chat"))
    turns = UserTurn("A", [BAD, FIRST]), ModelTurn(Reply("B")), UserTurn("C", [SECOND])
    await server.create_model().complete(build_request(*turns))
    assert find_images(server.requests[-1]) == [FIRST, SECOND]


async def test_a_limit_on_the_image_count_omits_the_oldest(server):
    too_many = build_error_response(400, "At most 1 image(s) may be provided in one request.")
    server.set_responses(
        lambda request: too_many if len(find_images(request)) > 1 else build_response("chat")
    )
    await server.create_model().complete(build_request(UserTurn("Look.", [FIRST, SECOND, THIRD])))
    assert find_images(server.requests[-1]) == [THIRD]


async def test_an_image_that_makes_the_body_too_large_is_omitted(server):
    server.set_responses(
        lambda r: (
            build_error_response(413, "Too large") if len(r.body) > 9000 else build_response("chat")
        )
    )
    images = [FIRST, Image(bytes(10_000)), SECOND]
    await server.create_model().complete(build_request(UserTurn("Look.", images)))
    assert (find_images(server.requests[-1]), len(server.requests)) == ([FIRST, SECOND], 2)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("This model does not support image input.", []),
        ("This model does not support image/webp.", [SECOND]),
    ],
)
async def test_only_a_text_only_model_is_sent_no_further_images(server, message, expected):
    server.set_responses(build_error_response(400, message), build_response("chat"))
    model = server.create_model()
    for image in (FIRST, SECOND):
        reply = await model.complete(build_request(UserTurn("Look.", [image])))
    assert (find_images(server.requests[-1]), len(server.requests)) == (expected, 3)
    assert len(reply.omitted_images) == 1 - len(expected)


@pytest.mark.parametrize(("message", "request_count"), [("Bad image.", 18), ("Bad seed.", 20)])
async def test_a_rejection_with_another_cause_is_raised_after_few_requests(
    server, message, request_count
):
    server.set_responses(build_error_response(400, message))
    images = [Image(b"%d" % index) for index in range(160)]
    with pytest.raises(ModelError, match=message):
        await server.create_model().complete(build_request(UserTurn("Look.", images)))
    assert len(server.requests) == request_count
