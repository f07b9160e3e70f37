"""Tools that the driver executes itself, because they act on the run."""

from outlast.core.errors import UsageError
from outlast.core.history import READ_RESULT
from outlast.core.messages import Json
from outlast.core.tool import Tool
lazy from outlast.core.agent import AgentSpec


class Question(Tool):
    """Ask the user a question, and wait for the answer."""

    name = "ask_user"

    def run(self, question: str) -> str:
        """Prompt on the terminal. Inside a run, the driver handles the call instead."""
        return input(f"{question} ")


class Handoff(Tool):
    """A tool that transfers the conversation to another agent."""

    in_order = True

    def __init__(self, agent: AgentSpec) -> None:
        self.agent = agent
        self.name = f"transfer_to_{agent.tool_name}"[:64]
        self.description = f"Hand the conversation to {agent.name}. {agent.description}".strip()

    def run(self) -> AgentSpec:
        return self.agent


class SubAgent(Tool):
    """An agent as a tool. In a run, each call is a child run with a journal of its own."""

    on_crash = "retry"
    timeout = None

    def __init__(self, agent: AgentSpec) -> None:
        self.agent = agent
        self.name = agent.tool_name
        self.description = agent.description or f"Give a task to the agent {agent.name}."

    def build_prompt(self, arguments: Json) -> str:
        """Return the prompt of the child run for a call with `arguments`."""
        return str(arguments["prompt"])


class ProgramTool(SubAgent):
    """The tool of `code_mode`. Each call is a child run that executes the model's Python."""

    def run(self, code: str) -> str:
        """Raise UsageError. Inside a run, the driver starts a child run instead.

        Args:
            code: The Python program.
        """
        raise UsageError(f"{self.name} needs a run. Pass code_mode(...) to Agent(tools=...).")


class ReadResult(Tool):
    """Read part of an earlier result that was clipped or cleared."""

    name = READ_RESULT
    on_crash = "retry"

    @staticmethod
    def run(call_id: str, start: int = 0) -> tuple[str, int]:
        """Return the call id and the offset, which the driver then reads from the journal."""
        return call_id, max(start, 0)


ask_user = Question()
read_result = ReadResult()
