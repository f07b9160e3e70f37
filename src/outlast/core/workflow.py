"""What the runtime knows of a workflow's definition. `outlast.Workflow` implements it."""

import json
import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from outlast.core.agent import AgentSpec
from outlast.core.text import PLACEHOLDER

SECRET_REFERENCE = re.compile(r"\[masked:([^\s#\"]+)#(\d+)\]")
"""Stands for a secret in a workflow's stored value: a variable's name, and an index."""


def mask_secrets(text: str) -> str:
    """Return a stored value with the plain placeholder for each reference to a secret."""
    return SECRET_REFERENCE.sub(PLACEHOLDER, text)


class WorkflowSpec[OutputT = Any](AgentSpec[Any, OutputT]):
    """A definition whose next action comes from a function. It has no model and no tools."""

    function: Callable[..., Any]

    def encode_input(self, value: object) -> str:
        """Return the JSON text that the journal stores, or raise UsageError."""
        raise NotImplementedError

    def is_same_input(self, first_text: str, second_text: str) -> bool:
        """Compare two encoded inputs by value: the order of a set differs between processes."""
        raise NotImplementedError

    def parse_input(self, text: str) -> object:
        """Return the input that a user has typed: JSON if the workflow accepts it, or else text."""
        if not text.strip():
            return None
        with suppress(ValueError):
            value = json.loads(text)
            self.encode_input(value)
            return value
        return text

    def execute(self, context: Any, input_text: str) -> Coroutine[Any, Any, str]:
        """Call the function with a `WorkflowContext`, and return its output as JSON text."""
        raise NotImplementedError

    def decode_output(self, text: str) -> Any:
        """Convert a stored output to its type, or raise UsageError."""
        raise NotImplementedError
