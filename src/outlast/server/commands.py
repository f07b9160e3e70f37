"""The run commands. Each is available as a POST route and as a WebSocket message.

The command classes' names and docstrings are published in the OpenAPI document.
"""

from typing import Annotated, Any, ClassVar, Self, final

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from outlast.core.errors import UsageError
from outlast.core.events import Pending
from outlast.core.messages import generate_id
from outlast.core.text import truncate_to_line
from outlast.core.workflow import WorkflowSpec
from outlast.runtime.recovery import log_errors
from outlast.runtime.run_start import StartOptions
from outlast.server.caller import Caller, require_operator, require_permission
from outlast.server.repeated_forks import is_same_fork
from outlast.server.schemas import Run
from outlast.server.service import Service
from outlast.server.uploads import Upload, process_uploads
from outlast.system.threads import call_user_function

Uploads = Annotated[list[Upload], Field(max_length=50, description="Images and other files.")]
ModelSpec = Annotated[str | None, Field(max_length=300, description="A model, as provider/name.")]
MessageId = Annotated[str | None, Field(description="A repeated id adds no message.")]
NewRunId = Annotated[str | None, Field(description="The new run's id. The default is random.")]
DecisionAuthor = Annotated[str, Field(max_length=200, description="Who decided, for the journal.")]


_USER_FIELDS = {
    "agent",
    "call_id",
    "files",
    "id",
    "input",
    "message",
    "message_id",
    "metadata",
    "prompt",
    "reason",
    "step",
    "text",
    "title",
}
_RESTRICTED_FIELDS = {
    "model": "can_choose_model",
    "instructions": "can_override",
    "arguments": "can_override",
    "always": "can_override",
}
"""The fields that need a permission of `Caller`. Those in neither table are the operator's."""


class Command(BaseModel):
    """A command that is the operator's alone, unless it overrides `_authorize`."""

    model_config = ConfigDict(extra="forbid")
    is_awaited_input: ClassVar[bool] = False
    """True for what a run waits for. A user may send only that to an internal run."""

    def _authorize(self, caller: Caller) -> None:
        require_operator(caller, "This command")

    async def _apply(self, service: Service, run_id: str) -> str | None:
        raise NotImplementedError

    @final
    async def execute(self, service: Service, run_id: str = "") -> str | None:
        """Execute the command for the service's caller. Return the id of a run that it created."""
        if run_id and not service.caller.is_operator:
            state = await service.load_state(run_id)
            # Cancelling a guardrail's child run, for example, could change the verdict.
            if state.started.is_internal and not self.is_awaited_input:
                require_operator(service.caller, "This command on an internal run")
        self._authorize(service.caller)
        return await self._apply(service, run_id)

    async def execute_and_describe(self, service: Service, run_id: str = "") -> Run:
        run_id = await self.execute(service, run_id) or run_id
        await service.maintenance.take_ownership(run_id)
        return await service.describe_run(run_id, getattr(self, "message_id", None))


class _UserCommand(Command):
    """A command that an application's users may send for the runs that they reach."""

    def _authorize(self, caller: Caller) -> None:
        for name, field in type(self).model_fields.items():
            if name in _USER_FIELDS or getattr(self, name) == field.default:
                continue
            if permission := _RESTRICTED_FIELDS.get(name):
                require_permission(getattr(caller, permission), f"set `{name}`", permission)
            else:
                require_operator(caller, f"The field `{name}`")


class Start(_UserCommand):
    """Start a run, and return at once. The same id, agent and prompt attach to that run.

    With a `message_id`, the prompt is added to run `id` if that exists.
    """

    prompt: str = Field(default="", description="The first message of an agent.")
    input: Any = Field(default=None, description="The input of a workflow, as any JSON value.")
    message_id: MessageId = None
    agent: str | None = Field(None, description="The default is the first that is served.")
    id: NewRunId = None
    model: ModelSpec = None
    files: Uploads = []
    metadata: dict[str, Any] | None = Field(
        default=None, description="Added to the caller's metadata."
    )

    @model_validator(mode="after")
    def _require_prompt_or_agent(self) -> Self:
        if not self.model_fields_set & {"prompt", "input", "agent"}:
            raise ValueError("pass `prompt` for an agent, or `input` or `agent` for a workflow")
        return self

    async def _apply(self, service: Service, run_id: str) -> str:
        # The lock prevents another caller from taking the id after it has been validated.
        async with service.get_lock(f"id {self.id or generate_id()}"):
            return await self.start_run(service, await service.validate_new_id(self.id))

    async def start_run(self, service: Service, run_id: str) -> str:
        """Start the run under `run_id`, which the server has validated or derived."""
        loaded_agent = service.get_agent(self.agent)
        metadata = service.caller.build_run_metadata(self.metadata)
        if not self.metadata and await service.has_run(run_id):
            # The run may have more keys than the caller's metadata.
            metadata = (await service.load_state(run_id)).started.metadata or {}
        if await service.runtime.has_run(run_id) and not await service.get_run_agent(run_id):
            raise UsageError.from_template(
                t"Run {run_id:run} exists and belongs to another agent. Use a new id."
            )
        if isinstance(loaded_agent.agent, WorkflowSpec):
            value = self._get_workflow_input(loaded_agent.agent)
            await service.runtime.start(
                loaded_agent.agent,
                value,
                run_id,
                loaded_agent.deps,
                replay=False,
                metadata=metadata or None,
            )
            return run_id
        if self.input is not None:
            raise UsageError(
                f"'{loaded_agent.agent.name}' is an agent: pass `prompt`, not `input`."
            )
        is_continued = self.message_id is not None and await service.runtime.has_run(run_id)
        # A later message keeps the run's model.
        model = service.resolve_model(self.model) or (None if is_continued else service.models)
        async with service.get_lock(run_id):
            prompt, images, attachments = await process_uploads(
                service,
                run_id,
                loaded_agent,
                self.prompt,
                self.files,
                self.message_id,
                is_first_message=True,
            )
            options = StartOptions(
                images=images,
                model=model or None,
                attachments=attachments,
                metadata=metadata or None,
            )
            arguments = loaded_agent.agent, prompt, run_id, loaded_agent.deps
            if self.message_id is None:
                await service.runtime.start(*arguments, replay=False, **options)
            else:
                await service.runtime.send(*arguments, message_id=self.message_id, **options)
        return run_id

    def _get_workflow_input(self, workflow: WorkflowSpec) -> object:
        if self.model or self.files or self.message_id or (self.prompt and self.input is not None):
            raise UsageError(
                f"'{workflow.name}' is a workflow: pass `input`, with no `prompt`, `model`, "
                "`files` or `message_id`. To make a retry harmless, pass `id`."
            )
        return workflow.parse_input(self.prompt) if self.input is None else self.input


class Send(_UserCommand):
    """Add a message. A run that is working takes it up at its next step."""

    text: str
    message_id: MessageId = None
    model: ModelSpec = None
    files: Uploads = []

    async def _apply(self, service: Service, run_id: str) -> None:
        run = await service.get_root_run(run_id)
        model = service.resolve_model(self.model)
        if run.id != run_id:
            raise UsageError.from_template(
                t"Run {run_id:run} belongs to a sub-agent. Send the message to run {run.id:run}."
            )
        # Validate first, so that a rejected message stores no attachment.
        await run.validate_config(has_new_models=bool(model))
        async with service.get_lock(run_id):
            loaded_agent = await service.get_run_agent(run_id)
            text, images, attachments = await process_uploads(
                service, run_id, loaded_agent, self.text, self.files, self.message_id
            )
            await run.send(
                text,
                message_id=self.message_id,
                images=images,
                model=model,
                attachments=attachments,
            )


class Approve(_UserCommand):
    """Let a call run, perhaps with other arguments. `always` covers that tool's later calls."""

    is_awaited_input = True

    call_id: str
    arguments: dict[str, Any] | None = None
    always: bool = False
    by: DecisionAuthor = ""

    @field_validator("arguments")
    @classmethod
    def _reject_null_edit(cls, arguments: dict[str, Any] | None) -> dict[str, Any]:
        if arguments is None:
            raise ValueError(
                "an edit must be a JSON object, got null. Omit `arguments` to approve the call "
                "unchanged"
            )
        return arguments

    async def _apply(self, service: Service, run_id: str) -> None:
        run = await service.get_root_run(run_id)
        caller = service.caller
        if not caller.is_operator:
            states = [await service.load_state(run_id), await service.load_state(run.id)]
            await self._authorize_call(caller, [item for state in states for item in state.pending])
        by = self.by or caller.author
        await run.approve(self.call_id, self.arguments, always=self.always, by=by)

    async def _authorize_call(self, caller: Caller, pending_calls: list[Pending]) -> None:
        pending = next((item for item in pending_calls if item.call_id == self.call_id), None)
        if not pending:
            raise UsageError(
                f"This run has no call '{truncate_to_line(self.call_id)}' that waits for a "
                "decision: it is unknown or already decided."
            )
        if pending.reason == "in_doubt":
            require_permission(
                caller.can_override, "repeat a call that is in doubt", "can_override"
            )
        rule = caller.can_approve
        is_allowed = await call_user_function(rule, pending) if callable(rule) else rule
        require_permission(is_allowed, f"approve this call of {pending.name}", "can_approve")


class Deny(_UserCommand):
    """Refuse a call. The model is told the reason."""

    is_awaited_input = True

    call_id: str
    reason: str = ""
    by: DecisionAuthor = ""

    async def _apply(self, service: Service, run_id: str) -> None:
        run = await service.get_root_run(run_id)
        await run.deny(self.call_id, self.reason, by=self.by or service.caller.author)


class Reply(_UserCommand):
    """Answer a question that the agent asked with `ask_user`."""

    is_awaited_input = True

    call_id: str
    text: str
    by: DecisionAuthor = ""

    async def _apply(self, service: Service, run_id: str) -> None:
        run = await service.get_root_run(run_id)
        await run.answer(self.call_id, self.text, by=self.by or service.caller.author)


class Signal(Command):
    """Send a value to a workflow. It is buffered until `wait_for_signal(name)` takes it."""

    is_awaited_input = True

    name: str
    value: Any = None
    idempotency_key: str | None = Field(
        default=None, description="A repeat with the same name and key adds nothing."
    )

    def _authorize(self, caller: Caller) -> None:
        require_permission(caller.can_signal, "send a signal", "can_signal")

    async def _apply(self, service: Service, run_id: str) -> None:
        run = await service.get_run(run_id)
        await run.signal(self.name, self.value, idempotency_key=self.idempotency_key)
        with log_errors(f"Run {run_id} has its signal, but can't be resumed"):
            await _resume_queued_root(service, run_id)


class Cancel(_UserCommand):
    """Stop mid-step. A message or a resume can continue the run later."""

    async def _apply(self, service: Service, run_id: str) -> None:
        await (await service.get_run(run_id)).cancel()
        if (await service.load_state(run_id)).started.parent:
            await _resume_queued_root(service, run_id)  # it was waiting for this sub-agent


async def _resume_queued_root(service: Service, run_id: str) -> None:
    root_info = await (await service.get_root_run(run_id)).info()
    if root_info.status == "queued" and await service.get_run_agent(root_info.id):
        await Resume().execute(service, root_info.id)


class Resume(_UserCommand):
    """Continue a run that was interrupted, stopped or cancelled, or that failed."""

    model: ModelSpec = None

    async def _apply(self, service: Service, run_id: str) -> None:
        root_info = await (await service.get_root_run(run_id)).info()
        loaded_agent = await service.get_run_agent(root_info.id)
        if not loaded_agent:
            command = (await service.describe_run(root_info.id)).resume_command
            hint = f" Serve it with --agent, or use: {command.text}" if command else ""
            raise UsageError.from_template(
                t"This server does not serve the agent '{root_info.agent}' "
                t"that started run {root_info.id:run}.{hint}"
            )
        await service.runtime.resume(
            loaded_agent.agent,
            root_info.id,
            loaded_agent.deps,
            model=service.resolve_model(self.model),
        )


class Fork(_UserCommand):
    """Start a new run from this one's first `step` steps. At 0, a message replaces the prompt.

    A repeat with the same `id`, `step` and `message` returns the existing fork.
    """

    step: int
    message: str | None = None
    model: ModelSpec = None
    instructions: str | None = None
    id: NewRunId = None
    files: list[Upload] = Field([], max_length=50, description="Files for the message.")

    async def _apply(self, service: Service, run_id: str) -> str:
        run = await service.get_run_with_agent(run_id)
        started = (await run.state()).started
        if started.is_workflow or started.parent:
            # The fork would act again on the approvals and signals that led up to it.
            action = "fork a workflow or a child run"
            require_permission(service.caller.can_override, action, "can_override")
        files = [upload.to_file() for upload in self.files]
        model = service.resolve_model(self.model)
        async with service.get_lock(f"id {self.id or generate_id()}"):
            new_id = await service.validate_new_id(self.id)
            if not await is_same_fork(service, new_id, run_id, self.step, self.message):
                arguments = self.step, self.message, model, self.instructions
                await run.fork(*arguments, id=new_id, files=files)
        return new_id


class SetModel(_UserCommand):
    """Use another model from the next request on, or for a request that waits to be sent."""

    model: str = Field(min_length=1, max_length=300, description="A model, as provider/name.")

    async def _apply(self, service: Service, run_id: str) -> None:
        run = await service.get_run(run_id)
        await run.set_model(service.resolve_model(self.model) or self.model)


class Rename(_UserCommand):
    """Give the run a title."""

    title: str

    async def _apply(self, service: Service, run_id: str) -> None:
        await (await service.get_run(run_id)).rename(self.title)


class Close(_UserCommand):
    """End what the run's tools keep across turns, such as an app that it started."""

    async def _apply(self, service: Service, run_id: str) -> None:
        if service.runtime.has_active_task(run_id):
            raise UsageError.from_template(
                t"Run {run_id:run} is running. Wait for it to finish, or cancel it first."
            )
        await (await service.get_run(run_id)).close()


RUN_COMMANDS: dict[str, type[Command]] = {
    "send": Send,
    "approve": Approve,
    "deny": Deny,
    "answer": Reply,
    "signal": Signal,
    "cancel": Cancel,
    "resume": Resume,
    "fork": Fork,
    "set_model": SetModel,
    "rename": Rename,
    "close": Close,
}
ALL_COMMANDS = RUN_COMMANDS | {"start": Start}
