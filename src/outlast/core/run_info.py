"""The summary of a run for listings. The journal stores it alongside the events."""

from msgspec import Struct
from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.messages import NO_USAGE, Usage
from outlast.core.metadata import NO_METADATA, Metadata, freeze_metadata

MAX_PROMPT_PREVIEW_LENGTH = 500


class RunInfo(Struct, frozen=True):
    id: str
    agent: str = ""
    prompt: str = ""
    """The start of the first prompt."""
    title: str = ""
    status: e.Status = "running"
    model: str = ""
    steps: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """The cost in US dollars, including sub-agents, or None if a price is unknown."""
    created: float = 0.0
    updated: float = 0.0
    parent: str | None = None
    host: str = ""
    metadata: Metadata = NO_METADATA
    """The `metadata` that the run was started with. It is read-only."""
    wake_at: float | None = None
    """While the run is `waiting`, the Unix time of its earliest timer or deadline, if any."""
    is_sleeping: bool = False
    """True while the run is `waiting` only for `wake_at`, and not for a decision or a signal."""
    is_workflow: bool = False


_STATUS_BY_EVENT_CLASS: dict[type[e.Event], e.Status] = {
    e.RunStarted: "running",
    e.RunResumed: "running",
    e.RunQueued: "queued",
    e.RunForked: "queued",
    e.RunWaiting: "waiting",
}


def get_status_after(event: e.Event) -> e.Status | None:
    return event.status if type(event) is e.RunFinished else _STATUS_BY_EVENT_CLASS.get(type(event))


def update_run_info(info: RunInfo, event: e.Event) -> RunInfo:
    """Return `info` updated with `event`, or the same object if nothing changed."""
    # The most frequent events come first, since a new process folds a run's whole journal.
    if type(event) is e.ToolStarted or (type(event) is e.ToolFinished and event.usage is None):
        return info
    match event:
        case e.ModelReplied():
            info = _add_usage(replace(info, steps=info.steps + 1), event.reply.usage)
        case e.StepScheduled():
            return replace(info, steps=info.steps + 1, updated=event.at)
        case e.RunQueued() | e.RunResumed() | e.RunFinished():
            status = get_status_after(event)
            return replace(info, status=status, wake_at=None, is_sleeping=False, updated=event.at)
        case e.MessageSent():
            return info
        case (
            e.ToolFinished(usage=usage) | e.Compacted(usage=usage) | e.ChildRunFinished(usage=usage)
        ):
            if usage is None:
                return info
            info = _add_usage(info, usage)
        case e.RunStarted(agent=agent, parent=parent, origin=origin):
            prompt = event.prompt[:MAX_PROMPT_PREVIEW_LENGTH]
            info = RunInfo(
                info.id,
                agent,
                prompt,
                created=event.at,
                parent=parent,
                host=origin.host,
                metadata=freeze_metadata(event.metadata),
                is_workflow=event.is_workflow,
            )
        case e.RunForked():
            # A fork's cost is its own: the copied steps are counted in the source run.
            zero_usage = {"input_tokens": 0, "output_tokens": 0, "cost": NO_USAGE.cost}
            info = replace(info, status="queued", title="", created=event.at, **zero_usage)
            info = replace(info, wake_at=None, is_sleeping=False)
        case e.AgentSet(setup=setup):
            info = replace(info, model=setup.models[0]["spec"])
        case e.RequestFailed():  # only `updated` changes
            pass
        case e.Renamed(title=title):
            info = replace(info, title=title)
        case e.RunWaiting(wake_at=wake_at, needs_input=needs_input):
            info = replace(info, status="waiting", wake_at=wake_at, is_sleeping=not needs_input)
        case _:
            return info
    return replace(info, updated=event.at)


def _add_usage(info: RunInfo, usage: Usage) -> RunInfo:
    total = Usage(info.input_tokens, info.output_tokens, cost=info.cost) + usage
    return replace(
        info, input_tokens=total.input_tokens, output_tokens=total.output_tokens, cost=total.cost
    )
