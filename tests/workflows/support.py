class Recorder:
    """Creates steps that record their calls, and return the number of calls so far."""

    def __init__(self, failing=()):
        self.calls = []
        self.failing = set(failing)

    def create_step(self, name):
        async def step(value) -> int:
            self.calls.append(f"{name}{value}")
            if self.calls[-1] in self.failing:
                raise ValueError(self.calls[-1])
            return len(self.calls)

        step.__name__ = name
        return step


async def wake_run(runtime, definition, run_id):
    """Drive a waiting run, as a process that serves it does once its timer is due."""
    return await (await runtime.resume(definition, run_id)).result()
