import asyncio

from arbor.protocol.batching import Batcher


def test_names_share_requests_and_neither_a_cancelled_caller_nor_a_failure_harms_others():
    requests = []

    async def send(names):
        requests.append(names)
        await asyncio.sleep(0.01)
        if "bad" in names:
            raise ValueError("refused")
        return [name.upper() for name in names]

    async def main():
        batcher = Batcher(send)
        calls = [asyncio.create_task(batcher.answer("bad"))]
        while not requests:
            await asyncio.sleep(0)
        calls += [asyncio.create_task(batcher.answer(name)) for name in "abc"]
        await asyncio.sleep(0)
        calls[1].cancel()
        return await asyncio.gather(*calls, return_exceptions=True)

    failed, cancelled, *answers = asyncio.run(main())
    assert requests == [["bad"], ["a", "b", "c"]]
    assert (type(failed), type(cancelled), answers) == (ValueError, asyncio.CancelledError, ["B", "C"])
