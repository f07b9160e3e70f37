"""A scripted inference server for the embedded model's decoder."""

from outlast.core.messages import Request, ToolSpec
from outlast.models.embedded.decoding.backend import Completion
from outlast.models.embedded.decoding.decoder import ReplyDecoder
from outlast.models.embedded.decoding.syntax import JSON_LIST


def build_tool_spec(name, *required):
    fields = {key: {"type": "string"} for key in required}
    return ToolSpec(name, "", {"type": "object", "properties": fields, "required": [*required]})


class ScriptedBackend:
    """Each of `texts` is either a completion, or a part of the continuation to select."""

    def __init__(self, answer_probability, *texts, is_truncated=False):
        self.answer_probability, self.texts = answer_probability, list(texts)
        self.is_truncated = is_truncated
        self.requests, self.selections, self.events = [], [], []

    def emit(self, event):
        self.events.append(event)

    async def generate_text(self, prompt, options, on_text=None):
        self.requests.append({"prompt": prompt, **options})
        text = self.texts.pop(0)
        stop_string = next((stop for stop in options.get("stop", ()) if stop in text), "")
        text = text.partition(stop_string)[0] if stop_string else text
        for character in text if on_text else ():
            on_text(character)
        return Completion(text, self.is_truncated and not self.texts, stop_string)

    async def select_continuation(self, prompt, continuations, biased_token_ids=()):
        self.selections.append(continuations)
        expected = self.texts.pop(0)
        return next(index for index, text in enumerate(continuations) if expected in text)

    async def get_token_probabilities(self, prompt):
        return {"answer": self.answer_probability, "other": 1 - self.answer_probability}

    async def tokenize(self, text):
        return []

    async def generate_reply(self, tools, *turns, syntax=JSON_LIST, **options):
        request = Request(turns, tools=tools, **options)
        return await ReplyDecoder(self, syntax, request, "").generate_reply()

    def join_deltas(self, event_type):
        return "".join(event.text for event in self.events if event.type == event_type)
