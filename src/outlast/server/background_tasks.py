"""The requests that a chat client makes for itself, such as for a chat's title.

They quote the user's messages, so an agent that received one would act on those messages again.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from outlast.core.actions import RunGuardrail
from outlast.core.errors import ModelError, UsageError
from outlast.core.events import Checked
from outlast.core.messages import Reply, Request, UserTurn
from outlast.core.metadata import freeze_metadata
from outlast.core.middleware import select_middleware
from outlast.core.model import EmitCallback, LanguageModel
from outlast.core.tool import Context
from outlast.models import choose_model
from outlast.runtime.dependencies import call_deps_factory
from outlast.runtime.executors.guardrail import FunctionGuardrailExecutor
from outlast.runtime.executors.model_middleware import ModelMiddlewareChain
from outlast.runtime.loader import LoadedAgent
from outlast.runtime.model_selection import to_model_list
from outlast.server.openai_sessions import Completion
from outlast.server.service import Service
from outlast.system import redaction

TASK_HEADER = "Outlast-Task"

# Open WebUI removes its task metadata before it sends a request, so only the prompt identifies one.
_TASK_HEADING = re.compile(r"### Task:\s+")
_HISTORY_MARKERS = ("<chat_history>", "### Chat History:", "### Messages Being Compacted:")
_RETRIEVAL_TASK = "Respond to the user query"
"""Follows the same heading when Open WebUI adds documents to a real message of the user's."""
_TRANSCRIPT_START = re.compile(r"<chat_history>\s*(USER|ASSISTANT|SYSTEM): ")
_OTHER_TASK_PREFIXES = (
    "Your task is to reflect the speaker's",  # an emoji, in a voice call
    "You have been provided with a set of responses",  # merging several models' answers
    "Review the completed conversation turn",  # long-term memory
)
_TOOL_SELECTION_INSTRUCTION = "Your task is to choose and return the correct tool(s)"


def is_background_task(completion: Completion, headers: Mapping[str, str]) -> bool:
    if headers.get(TASK_HEADER):
        return True
    *earlier_messages, last_message = completion.messages
    if any(message.role != "system" for message in earlier_messages):
        return False
    text = last_message.text.strip()
    if heading := _TASK_HEADING.match(text):
        is_retrieval = text.startswith(_RETRIEVAL_TASK, heading.end())
        return not is_retrieval and any(marker in text for marker in _HISTORY_MARKERS)
    # Templates from older versions and from administrators lack the heading.
    ends_with_transcript = text.endswith("</chat_history>") and _TRANSCRIPT_START.search(text)
    return (
        bool(ends_with_transcript and not completion.stream)
        or text.startswith(_OTHER_TASK_PREFIXES)
        or any(_TOOL_SELECTION_INSTRUCTION in message.text for message in earlier_messages)
    )


async def complete_background_task(service: Service, completion: Completion) -> Reply:
    """Send one request to the agent's model, with no tools, agent instructions or run."""
    loaded_agent = service.get_agent(completion.model)
    texts = [
        (message.role, redaction.redact_secrets(message.text)) for message in completion.messages
    ]
    instructions = "\n\n".join(text for role, text in texts if role == "system")
    prompt = "\n\n".join(text for role, text in texts if role != "system")
    context = None
    # The prompt may quote a message that a guardrail has blocked.
    for name, guardrail in loaded_agent.agent.guardrails_by_name.items():
        if guardrail.subject == "prompt":
            check = RunGuardrail(guardrail, prompt, Checked(name, "prompt", "pass"))
            context = context or await _create_context(service, loaded_agent)
            match await FunctionGuardrailExecutor().run_guardrail(check, context):
                case [Checked(action="stop", reason=reason)]:
                    raise UsageError(f"Guardrail {name} stopped the request. {reason}".strip())
                case [Checked(action="replace", reason=text)]:
                    prompt = text
    models = (
        service.models or to_model_list(loaded_agent.agent.model) or [(await choose_model())[0]]
    )
    request = Request([UserTurn(prompt)], instructions, may_call=False)
    complete = partial(_complete_with_fallback, models)
    if middleware := select_middleware(loaded_agent.agent.middleware, "wrap_model_request"):
        context = context or await _create_context(service, loaded_agent)
        return await ModelMiddlewareChain(middleware, context, complete, None).request_reply(
            request
        )
    return await complete(request, None)


async def _complete_with_fallback(
    models: Sequence[LanguageModel], request: Request, emit: EmitCallback | None
) -> Reply:
    for model in models[:-1]:
        with suppress(ModelError):
            return await model.complete(request, emit)
    return await models[-1].complete(request, emit)


async def _create_context(service: Service, loaded_agent: LoadedAgent) -> Context:
    metadata = freeze_metadata(service.caller.build_run_metadata())
    deps = loaded_agent.deps
    if deps is None:
        deps = await call_deps_factory(loaded_agent.agent, metadata)
    return Context("", "", deps, metadata=metadata)
