"""The agents that the terminal, the server and the worker load: those named in BENCH_AGENTS."""

import os

from scripted.agents import get_agent

globals().update({name: get_agent(name) for name in os.environ["BENCH_AGENTS"].split()})
