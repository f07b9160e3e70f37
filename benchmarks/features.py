"""The features of benchmarks/interfaces.py, each with its input and its untimed set-up."""

import random
import struct
import zlib
from dataclasses import dataclass
from functools import partial

from scripted.agents import get_skills_directory
from scripted.jobs import IMAGE_BYTES, Job, build_answer

from outlast.core.messages import generate_id


@dataclass
class Feature:
    name: str
    usual_size: int
    unit: str
    agent: str
    """The name of its agent or workflow, where `{}` is the size."""
    script: str = "reply"

    required_method = "send_message"

    @property
    def sizes(self):
        return self.usual_size, 10 * self.usual_size

    def get_answer(self, size):
        return "".join(Job(self.script, size).answer_deltas)

    async def prepare_samples(self, client, size):
        """Yield for each sample the operation to time, which returns the answer."""
        agent_name, prompt = self.agent.format(size), Job(self.script, size).prompt
        while True:
            yield partial(client.send_message, agent_name, generate_id(), prompt)


class Conversation(Feature):
    async def prepare_samples(self, client, size):
        run_id, setup_client = generate_id(), getattr(client, "setup_client", client)
        for index in range(size):
            await setup_client.send_message(self.agent, run_id, Job(self.script, index).prompt)
        while True:
            yield partial(client.send_message, self.agent, run_id, Job(self.script, size).prompt)


class Images(Feature):
    async def prepare_samples(self, client, size):
        images = [_build_png(seed) for seed in range(size)]
        async for send_message in super().prepare_samples(client, size):
            yield partial(send_message, images)


class Skills(Feature):
    async def prepare_samples(self, client, size):
        for index in range(size):
            directory = get_skills_directory(size) / f"report-{index}"
            directory.mkdir(parents=True, exist_ok=True)
            description = f"Writes report {index}. Use it when a customer asks for that report."
            frontmatter = f"---\nname: {directory.name}\ndescription: {description}\n---\n"
            (directory / "SKILL.md").write_text(frontmatter + f"Use template {index}.\n" * 200)
        async for send_message in super().prepare_samples(client, size):
            yield send_message


class Workflow(Feature):
    required_method = "run_workflow"

    async def prepare_samples(self, client, size):
        while True:
            yield partial(client.run_workflow, self.agent, generate_id(), size)


class Signal(Workflow):
    async def prepare_samples(self, client, size):
        setup_client = getattr(client, "setup_client", client)
        while True:
            run_id = generate_id()
            await setup_client.run_workflow(self.agent, run_id, size)
            yield partial(client.send_signal, self.agent, run_id, "".join(build_answer()))


def _build_png(seed):
    """Return a grayscale image of noise, of about IMAGE_BYTES."""
    width, generator = 1000, random.Random(seed)
    height = IMAGE_BYTES // width
    pixels = b"".join(b"\0" + generator.randbytes(width) for _ in range(height))
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(pixels), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


AGENT_RUN = Feature("Agent run", 10, "steps", "plain", "steps")
FEATURES = [
    AGENT_RUN,
    Feature("Parallel calls", 20, "calls", "plain", "parallel"),
    Conversation("Next message", 10, "earlier turns", "plain", "conversation"),
    Feature("Middleware", 10, "steps", "audited", "middleware"),
    Images("Files", 1, f"images of {IMAGE_BYTES // 1000} kB", "plain", "images"),
    Feature("Memory", 10, "saves and a search", "memory", "memory"),
    Skills("Skills", 10, "skills", "skills_{}", "skills"),
    Feature("Code mode", 200, "calls", "code", "program"),
    Feature("Tool search", 100, "tools", "search_{}", "search"),
    Workflow("Workflow", 100, "steps", "run_steps"),
    Workflow("Workflow map", 10, "child runs", "map_agents"),
    Signal("Signal", 100, "earlier steps", "await_signal"),
]
