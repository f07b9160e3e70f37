"""A nightly pipeline: research companies, write a report, critique it, and send it once.

Now:          outlast run --agent examples/nightly_report.py:publish_report '["Acme", "Globex"]'
Every night:  outlast worker --agent examples/nightly_report.py:publish_report
"""

from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from outlast import Agent, Context, Schedule, WorkflowContext, tool, workflow
from outlast.tools import read_page, search

researcher = Agent(
    "researcher", instructions="Summarize this company's news.", tools=[search, read_page]
)
writer = Agent("writer", instructions="Write a one-page report from the notes and any critique.")
critic = Agent("critic", instructions="List the claims of the draft that the notes do not support.")


@tool(on_crash="retry")  # a retry has the same `call_id`, so it cannot send a second copy
def send_report(report: str, context: Context) -> None:
    """Put the report in the outbox. With a mail API, pass `call_id` as the idempotency key."""
    Path("outbox").mkdir(exist_ok=True)
    Path("outbox", f"{context.call_id}.md").write_text(report, encoding="utf-8")


@workflow
async def publish_report(context: WorkflowContext, companies: list[str]) -> str:
    results = await context.map(
        lambda company: context.run_agent(researcher, company), companies, max_concurrency=20
    )
    notes = "Notes:\n" + "\n\n".join(result.output for result in results)
    draft = await context.run_agent(writer, notes)
    material = f"{notes}\n\nDraft:\n{draft.output}"
    critique = await context.run_agent(critic, material)
    report = await context.run_agent(writer, f"{material}\n\nCritique:\n{critique.output}")
    with suppress(TimeoutError):  # wait for the morning, or for `outlast signal RUN publish`
        await context.wait_for_signal("publish", timeout=timedelta(hours=5))
    await context.run_step(send_report, report.output)
    return report.output


nightly = Schedule(publish_report, "0 2 * * *", ["Acme", "Globex"], timezone="Europe/Berlin")
