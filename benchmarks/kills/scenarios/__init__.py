"""The runs that the campaign kills."""

from .agents import AGENT, MEMORY, PROGRAM
from .workflows import SIGNALS, WORKFLOW

SCENARIOS = {scenario.name: scenario for scenario in (AGENT, WORKFLOW, SIGNALS, PROGRAM, MEMORY)}
