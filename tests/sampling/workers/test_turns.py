"""The order in which samples reach the workers."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

from arbor.sampling.workers.fair_queue import Caller, FairQueue
from arbor.sampling.workers.quarantine import Quarantine

ALICE, ALICES_OTHER, BOB = Caller("alice", "run"), Caller("alice", "other"), Caller("bob", "run")


def order_of(*arrivals):
    """The callers of samples that are all under way, in the order in which a worker takes them."""

    async def arrive():
        queue = FairQueue(slots=1000)
        async with AsyncExitStack() as held:
            return [await held.enter_async_context(queue.turn(caller)) for caller in arrivals]

    priorities = asyncio.run(arrive())
    return [arrivals[index] for index in sorted(range(len(arrivals)), key=lambda index: -priorities[index])]


def test_a_late_user_or_run_takes_turns_with_one_that_has_asked_for_much():
    for late in (BOB, ALICES_OTHER):
        assert order_of(*[ALICE] * 100, *[late] * 3)[:8] == [late, ALICE] * 3 + [ALICE] * 2


def test_free_slots_go_to_the_user_who_has_fewest_and_cancelled_samples_take_none():
    async def crowd():
        queue, inside, leave = FairQueue(slots=60), Counter(), asyncio.Semaphore(0)

        async def sample(caller):
            async with queue.turn(caller):
                inside[caller] += 1
                await leave.acquire()
                inside[caller] -= 1

        async def settle():
            for _ in range(5):
                await asyncio.sleep(0)

        tasks = [asyncio.create_task(sample(each)) for each in (ALICE, ALICES_OTHER, BOB) for _ in range(200)]
        await settle()
        assert list(inside.values()) == [60, 8, 8]
        for _ in range(76):
            leave.release()
            await settle()
        assert inside[BOB] == 30
        assert abs(inside[ALICE] - inside[ALICES_OTHER]) <= 1

        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        inside.clear()
        tasks = [asyncio.create_task(sample(BOB)) for _ in range(100)]
        await settle()
        assert inside == {BOB: 60}

    asyncio.run(crowd())


def test_suspects_go_first_and_only_with_their_like():
    async def crowd():
        quarantine, inside, seen = Quarantine(), [], []

        async def sample(crashes):
            async with quarantine.admitted(crashes):
                inside.append(crashes)
                seen.append(inside.copy())
                await asyncio.sleep(0.001)
                inside.remove(crashes)

        await asyncio.gather(*map(sample, [0] + [2] * 40 + [0, 1] + [3] * 3))
        return seen

    seen = asyncio.run(crowd())
    assert seen[:4] == [[0], [3], [3], [3]]
    assert {tuple(each) for each in seen[4:44]} == {(2,) * count for count in range(1, 17)}
    assert sorted(seen[-1]) == [0, 1]
