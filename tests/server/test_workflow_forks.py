from pathlib import Path

from outlast import workflow
from outlast.testing import replay
from tests.workflows.support import Recorder


def test_a_workflow_is_forked_exported_and_deleted_over_http(serve):
    step = Recorder().create_step("s")

    @workflow
    async def count(context, step_count: int) -> list[int]:
        return [await context.run_step(step, index) for index in range(step_count)]

    client = serve(count)
    source_id = client.request_json("runs", {"input": 2})["id"]
    assert client.wait_until_idle(source_id)["output"] == [1, 2]
    for body, output in [({"step": 0, "message": "1"}, [3]), ({"step": 1}, [1, 4])]:
        fork_id = client.request_json(f"runs/{source_id}/fork", body)["id"]
        assert client.wait_until_idle(fork_id)["output"] == output
    response = client.post(f"/api/runs/{source_id}/fork", json={"step": 3})
    assert response.status_code == 400 and "Fork it at 0 to 2" in response.text
    assert client.delete(f"/api/runs/{source_id}").is_success
    Path("run.jsonl").write_bytes(client.get(f"/api/runs/{fork_id}/export").content)
    assert replay(count, "run.jsonl").output == [1, 4]
