"""A fake Chat Completions provider on loopback that follows a script, as `ScriptedModel` does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from outlast import Model
from outlast.testing.scripted_model import ScriptedModel, build_reply


class FakeProvider(ThreadingHTTPServer):
    """Set `script`. A function in it takes the request's JSON; a number is an error status."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, *script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.env = {"OUTLAST_MODEL": "openai-chat/scripted", "OUTLAST_BASE_URL": self.url}
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def model(self, **options):
        return Model("openai-chat/scripted", base_url=self.url, **options)

    def get_script_entry(self, request):
        self.requests.append(request)
        model = ScriptedModel()
        model.script = self.script
        line = model.get_script_entry(count_replies(request))
        return line(request) if callable(line) else line

    def handle_error(self, request, client_address):
        pass  # clients get killed

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


def count_replies(request):
    return sum(message["role"] == "assistant" for message in request["messages"])


def list_tool_results(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


def _find_pairing_error(messages):
    pending_ids = []
    for message in messages:
        if message["role"] == "tool":
            if not pending_ids or pending_ids.pop(0) != message["tool_call_id"]:
                return "a result has no call"
        elif pending_ids:
            break
        else:
            pending_ids = [call["id"] for call in message.get("tool_calls") or ()]
    return "a call has no result" if pending_ids else None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.answer(200, {"data": [{"id": "scripted"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if error_message := _find_pairing_error(request["messages"]):
            return self.answer(400, {"error": {"message": error_message}})
        try:
            if isinstance(line := self.server.get_script_entry(request), int):
                return self.answer(line, {"error": {"message": f"scripted status {line}"}})
            reply = build_reply(line)
        except Exception as error:
            return self.answer(400, {"error": {"message": f"{error!r}"}})
        calls = [
            {
                "index": index,
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": call.unreadable or json.dumps(call.arguments),
                },
            }
            for index, call in enumerate(reply.tool_calls)
        ]
        finish = "length" if reply.finish == "length" else "tool_calls" if calls else "stop"
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        if not request.get("stream"):
            message = {"role": "assistant", "content": reply.text or None, "tool_calls": calls}
            choice = {"message": message, "finish_reason": finish}
            return self.answer(200, {"choices": [choice], "usage": usage})
        text_chunks = [reply.text[start : start + 8] for start in range(0, len(reply.text), 8)]
        deltas = [{"content": piece} for piece in text_chunks] + [
            {"tool_calls": [c]} for c in calls
        ]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        chunks.append({"choices": [{"delta": {}, "finish_reason": finish}], "usage": usage})
        body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        return self.answer(200, body, "text/event-stream")

    def answer(self, status, body, content_type="application/json"):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
