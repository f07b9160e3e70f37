import asyncio
import threading

from outlast.system.threads import run_in_thread


async def test_sequential_jobs_reuse_one_thread_after_a_burst():
    barrier = threading.Barrier(8, timeout=30)
    await asyncio.gather(*(run_in_thread(barrier.wait) for _ in range(8)))
    assert len({await run_in_thread(threading.get_ident) for _ in range(50)}) == 1
