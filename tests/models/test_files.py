"""PDFs on the wire: in the provider's form, or as text if it does not accept them."""

import sys
from base64 import b64encode

import pytest

from outlast import Agent, AsyncRuntime, File, Image, ModelError, ToolCall
from outlast.core.messages import CallResult, ModelTurn, Reply, Request, ResultsTurn, UserTurn
from outlast.models.embedded.chat_messages import build_user_message
from outlast.system import pdf
from tests.models.samples import SPECS, build_response
from tests.models.sdk_types import validate_request
from tests.models.server import build_error_response
from tests.tools.test_page_pdf import build_pdf

DATA = build_pdf("Revenue rose")
ENCODED = b64encode(DATA)
PDF = File(DATA, name="q3.pdf", text="## Page 1\n\nRevenue rose", page_count=1)
PNG = Image(b"\x89PNG1")
PDF_MARKERS = {
    "chat": b'"type":"file"',
    "responses": b'"type":"input_file"',
    "anthropic": b'"type":"document"',
    "gemini": b'"mimeType":"application/pdf"',
}


def build_result_request(file):
    call = ToolCall("fetch", id="call_1")
    results = ResultsTurn([CallResult(call, "Attached.", images=[file])])
    return Request([UserTurn("Go"), ModelTurn(Reply(tool_calls=[call])), results])


def refuse_pdfs(status, message):
    def respond(request):
        if ENCODED in request.body:
            return build_error_response(status, message)
        return build_response("chat", streamed=request.json.get("stream"))

    return respond


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize("wire_format", SPECS)
async def test_a_pdf_is_sent_in_the_form_of_the_provider(server, wire_format):
    server.set_responses(build_response(wire_format))
    model = server.create_model(SPECS[wire_format], stream=False)
    await model.ask("Read", files=[PDF], images=[PNG])
    await model.complete(build_result_request(PDF))
    await model.complete(Request([UserTurn("Read", [Image(DATA)])]))
    for request in server.requests:
        validate_request(wire_format, request.json)
        assert PDF_MARKERS[wire_format] in request.body and request.body.count(ENCODED) == 1
        assert b"Revenue rose" not in request.body
    assert b"q3.pdf" in server.requests[0].body


async def test_mistral_gets_a_document_url(server):
    server.set_responses(build_response("chat"))
    await server.create_model("mistral/m").ask("Read", files=[PDF])
    part = server.last_json["messages"][0]["content"][1]
    assert part["document_url"] == f"data:application/pdf;base64,{ENCODED.decode()}"


@pytest.mark.parametrize(("spec", "wire_format"), [("groq/m", "chat"), ("ollama/m", "ollama")])
async def test_a_model_without_pdf_input_gets_the_text(server, spec, wire_format):
    server.set_responses(build_response(wire_format))
    model = server.create_model(spec, context_window=9000)
    await model.ask("Read", files=[PDF])
    await model.complete(build_result_request(PDF))
    for request in server.requests:
        assert b"Revenue rose" in request.body and ENCODED not in request.body


def test_the_embedded_model_gets_the_text():
    content = build_user_message(UserTurn("Read", [PDF]))["content"]
    assert content == f'Read\n\n<file name="q3.pdf">\n{PDF.text}\n</file>'


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "unknown variant `file`, expected `text`"),
        (400, "A maximum of 100 PDF pages may be provided."),
        (400, "Provider returned error"),
        (400, "prompt is too long: 250000 tokens > 200000 maximum"),
        (413, "Request entity too large"),
        (500, "unsupported content type: file"),
    ],
)
async def test_a_refused_pdf_becomes_text_for_the_rest_of_the_run(
    server, quick_retries, status, message
):
    server.set_responses(refuse_pdfs(status, message))
    async with AsyncRuntime() as runtime:
        agent = Agent("reader", server.create_model())
        run = await runtime.start(agent, "Read", "a", files=[PDF, PNG])
        assert (await run.result()).output == "Sunny."
        [reply] = [event.reply for event in await run.history() if event.type == "model_replied"]
        assert len(reply.converted_pdfs) == 1 and not reply.omitted_images
    server.requests.clear()
    async with AsyncRuntime() as runtime:
        run = await runtime.send(Agent("reader", server.create_model()), "And?", id="a")
        await run.result()
    [request] = server.requests
    assert b"Revenue rose" in request.body and b"image_url" in request.body


async def test_a_refused_image_leaves_the_pdf(server):
    def respond(request):
        is_refused = b"image_url" in request.body
        return build_error_response(400, "Invalid image") if is_refused else build_response("chat")

    server.set_responses(respond)
    request = Request([UserTurn("Read", [PDF, PNG])], requires_latest_images=False)
    reply = await server.create_model().complete(request)
    assert len(reply.omitted_images) == 1 and ENCODED in server.requests[-1].body


async def test_an_unrelated_error_is_raised(server, quick_retries):
    server.set_responses(build_error_response(400, "temperature is out of range"))
    with pytest.raises(ModelError, match="temperature"):
        await server.create_model().ask("Read", files=[PDF])


async def test_missing_text_needs_the_extra_and_is_then_extracted_once(server, monkeypatch):
    server.set_responses(build_response("chat"))
    model = server.create_model("groq/m")
    request = Request([UserTurn("Read", [File(DATA)])])
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pypdf", None)
        with pytest.raises(ModelError, match=r"outlast\[pdf\]"):
            await model.complete(request)
    extractions = []
    read_pdf = pdf.read_pdf
    monkeypatch.setattr(pdf, "read_pdf", lambda data: extractions.append(data) or read_pdf(data))
    await model.complete(request)
    await server.create_model("groq/other").complete(request)
    assert extractions == [DATA] and b"Revenue rose" in server.requests[-1].body


async def test_a_scan_gets_a_note(server):
    server.set_responses(build_response("chat"))
    await server.create_model("groq/m").ask("Read", files=[File(DATA, text="")])
    assert b"no text could be extracted" in server.requests[0].body


async def test_an_oversized_pdf_fails_its_own_message_only(server):
    def respond(request):
        if len(request.body) > 20_000:
            return build_error_response(400, "prompt is too long")
        return build_response("chat", streamed=True)

    server.set_responses(respond)
    agent = Agent("reader", server.create_model("groq/m", context_window=8000))
    async with AsyncRuntime() as runtime:
        run = await runtime.start(agent, "Read", files=[File(DATA, text="word " * 20_000)])
        assert "larger context window" in (await run.outcome()).reason
        await run.send("Use the start of it.")
        assert (await run.result()).output == "Sunny."
    assert b"does not fit the context window" in server.requests[-1].body
