"""The connection to Temporal, which clients and workers share."""

import asyncio
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from hashlib import blake2b

from outlast.core import events as e
from outlast.core.errors import OutlastError, UsageError
from outlast.core.run_info import RunInfo
from outlast.journal.base import Journal
from outlast.journal.postgres.journal import PostgresJournal
from outlast.runtime.run_log import RunLog
from outlast.system import redaction, settings
from outlast.system.extras import require_extra

with require_extra("cluster"):
    from temporalio import runtime as sdk
    from temporalio.api.enums.v1 import TaskQueueType
    from temporalio.api.taskqueue.v1 import TaskQueue
    from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
    from temporalio.client import Client
    from temporalio.common import WorkflowIDConflictPolicy
    from temporalio.envconfig import ClientConfig
    from temporalio.service import RPCError, RPCStatusCode

logger = logging.getLogger(__name__)

WORKFLOW_NAME = "OutlastRun"
WAKE_SIGNAL_NAME = "wake"
WORKFLOW_TASK_TIMEOUT_SECONDS = 5
"""How long Temporal waits for a worker to complete a workflow task."""

_RPC_TIMEOUT = timedelta(seconds=10)
_PERMANENT_ERROR_CODES = (
    RPCStatusCode.UNAUTHENTICATED,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.INVALID_ARGUMENT,
)


@dataclass(frozen=True)
class Cluster:
    """One journal's part of a Temporal namespace."""

    client: Client
    journal: PostgresJournal
    address: str

    @classmethod
    async def connect(cls, journal: Journal, address: str) -> Cluster:
        if not isinstance(journal, PostgresJournal):
            raise UsageError(
                f"Temporal's workers can't share the SQLite journal {journal.name}. Pass a "
                "postgresql:// URL as the journal, or set OUTLAST_JOURNAL to one."
            )
        return cls(await connect_client(address), journal, address)

    def get_task_queue(self, agent: str) -> str:
        """Return the task queue of `agent`. It has the journal's id: journals share namespaces."""
        if len(agent) > 50:
            agent = f"{agent[:37]}-{blake2b(agent.encode(), digest_size=6).hexdigest()}"
        return f"outlast-{self.journal.id}-{agent}"

    def get_workflow_id(self, run: RunInfo) -> str:
        return f"{self.get_task_queue(run.agent)}/{run.id}"

    async def start_workflow(self, run: RunInfo) -> None:
        """Start or wake the run's workflow. If Temporal is down, a recovery scan does so later."""
        try:
            await self.client.start_workflow(
                WORKFLOW_NAME,
                run.id,  # only the id, because a payload is limited to 2 MB
                id=self.get_workflow_id(run),
                task_queue=self.get_task_queue(run.agent),
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal=WAKE_SIGNAL_NAME,
                task_timeout=timedelta(seconds=WORKFLOW_TASK_TIMEOUT_SECONDS),
                rpc_timeout=_RPC_TIMEOUT,
            )
        except RPCError as error:
            if error.status in _PERMANENT_ERROR_CODES:
                raise translate_error(self.address, error) from None
            logger.warning("Run %s waits for Temporal at %s: %s", run.id, self.address, error)

    async def wake_open_workflow(self, run: RunInfo) -> None:
        """Make the run's workflow read the journal again, without starting one."""
        # It has closed, or Temporal is down. The workflow then ends when its timer fires.
        with suppress(RPCError):
            handle = self.client.get_workflow_handle(self.get_workflow_id(run))
            await handle.signal(WAKE_SIGNAL_NAME, rpc_timeout=_RPC_TIMEOUT)

    async def list_workers(self, agent: str) -> set[str]:
        """Return the workers that recently polled for the workflow tasks of `agent`.

        A worker with no free activity slot still polls for these.
        """
        request = DescribeTaskQueueRequest(
            namespace=self.client.namespace,
            task_queue=TaskQueue(name=self.get_task_queue(agent)),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        response = await self.client.workflow_service.describe_task_queue(
            request, timeout=_RPC_TIMEOUT
        )
        return {poller.identity for poller in response.pollers}

    async def may_have_worker(self, agent: str) -> bool:
        try:
            return bool(await self.list_workers(agent))
        # During an outage, assume that a worker exists and keep waiting.
        except RPCError:
            return True

    async def get_usage_error(self, run: RunInfo) -> str:
        """Return the UsageError with which a worker last refused the run, or "" if none did."""
        try:
            handle = self.client.get_workflow_handle(self.get_workflow_id(run))
            description = await handle.describe(rpc_timeout=_RPC_TIMEOUT)
        except RPCError:
            return ""
        for activity in description.raw_description.pending_activities:
            if activity.last_failure.application_failure_info.type == UsageError.__name__:
                return activity.last_failure.message
        return ""

    async def is_assigned_to_workers(self, run: RunInfo) -> bool:
        """Return True if workers will continue the run. One that a script left needs a resume."""
        if run.status != "running":
            return run.status == "queued"
        log = RunLog(self.journal, run.id)
        await log.catch_up()
        owner_events = await self.journal.read(run.id, log.state.owner_seq - 1, limit=1)
        return any(isinstance(event, e.RunResumed) and event.ticket for event in owner_events)


async def connect_client(address: str) -> Client:
    """Connect to `address`. Namespace, TLS and API key come from Temporal's own configuration."""
    if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}", address):
        raise UsageError("The Temporal address must have the form HOST:PORT, as in localhost:7233.")
    variables = {**settings.read_dotenv_settings(), **os.environ}
    redaction.register_credentials(variables.get("TEMPORAL_API_KEY"))
    try:
        config = ClientConfig.load_client_connect_config(override_env_vars=variables)
        redaction.register_credentials(config.get("api_key"))
        config["target_host"] = address
        async with asyncio.timeout(_RPC_TIMEOUT.seconds):
            client = await Client.connect(**config, runtime=_get_sdk_runtime(os.getpid()))
        request = DescribeNamespaceRequest(namespace=client.namespace)
        await client.workflow_service.describe_namespace(request, timeout=_RPC_TIMEOUT)
    except (RPCError, RuntimeError, ValueError, OSError) as error:
        raise translate_error(address, error) from None
    return client


@cache
def _get_sdk_runtime(process_id: int) -> sdk.Runtime:
    """Return this process's SDK runtime, which logs warnings. The default one prints them."""
    forwarding = sdk.LogForwardingConfig(logger)
    logging_config = sdk.LoggingConfig(sdk.TelemetryFilter("WARN", "ERROR"), forwarding)
    return sdk.Runtime(telemetry=sdk.TelemetryConfig(logging=logging_config))


def translate_error(address: str, error: Exception) -> OutlastError:
    # The SDK includes the complete Rust error, whose innermost message is the cause.
    inner_messages = re.findall(r'message: "(.*?)"', str(error))
    outer_message = str(error) or "it did not answer"
    cause = inner_messages[-1] if inner_messages else outer_message
    return OutlastError(
        f"Temporal at {address} can't be used ({redaction.redact_secrets(cause)}). "
        "Check the address, "
        "that the server is running, and TEMPORAL_NAMESPACE, TEMPORAL_TLS and TEMPORAL_API_KEY."
    )
