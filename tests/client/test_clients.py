"""What `Client` and `AsyncClient` offer to agents."""

import asyncio
import signal
import subprocess
import sys

import pytest

import arbor
from tests.servers import HELLO, eventually, frozen, ok

PING = [
    {
        "type": "function",
        "function": {"name": "ping", "parameters": {"properties": {"n": {"const": 1}}, "required": ["n"]}},
    }
]


def test_the_async_client_has_every_method_of_the_other():
    for blocking, other in [(arbor.Client, arbor.AsyncClient), (arbor.Run, arbor.AsyncRun)]:
        methods = [name for name in vars(blocking) if not name.startswith("_")]
        assert [name for name in methods if not asyncio.iscoroutinefunction(getattr(other, name, None))] == []


def test_a_tool_episode_with_the_async_client(server, llama):
    async def play(run, episode):
        options = {"tools": PING, "episode": episode}
        (call,) = await run.sample(HELLO, tool_choice="required", parallel_tool_calls=False, **options)
        assert [(each.name, each.arguments) for each in call.tool_calls] == [("ping", {"n": 1})]
        result = {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": "pong"}
        (answer,) = await run.sample([*HELLO, call.message, result], max_tokens=3, **options)
        assert len({call, answer}) == 2  # Samples can be hashed.
        return len(call.logprobs) + len(answer.logprobs)

    async def train():
        async with arbor.AsyncClient(server.url) as client:
            async with await client.start_run(llama, lora=True, chat_template="qwen2_5") as run:
                tokens = await asyncio.gather(play(run, "a"), play(run, "b"))
                assert '{"name": "ping", "arguments": {"n": 1}}' in (await run.episode("a"))[1]["prompt"]
                await run.step(["a", "b"], [1, 0])
                assert (await run.update_model()).metrics["completion_tokens"] == sum(tokens)
                await run.checkpoint("now", {"note": "first"})
            return await run.status()

    state = asyncio.run(train())
    assert state.state == "succeeded"
    assert ok(server.http.get(f"runs/{state.job_id}/checkpoints"))["data"][-1]["metadata"] == {
        "note": "first"
    }


def test_a_group_takes_response_ids_and_does_without_what_failed(server, start_run):
    run = start_run()
    first, second, third = (ok(server.chat(run.model))["id"] for _ in range(3))
    receipt = run.step([first, [second, third], "died before its first call", "unscored"], [1, 0, 0, None])
    assert (receipt.outcome, receipt.exact, receipt.empty) == ("queued", 2, 1)
    assert any("had no calls" in warning for warning in run.status().warnings)
    with pytest.raises(arbor.ArborError, match="no episode 'typo'"):
        run.step(["typo", "typo2"], [1, 0])
    with pytest.raises(ValueError, match="every reward is None"):
        run.step([first], [None])


def test_ctrl_c_ends_sample_many_and_frees_its_slots(server, llama):
    def waiting():
        return float(server.http.get("../metrics").text.partition("\narbor_waiting_choices ")[2].split()[0])

    script = f"import arbor; arbor.Client({server.url!r}).sample_many({llama!r}, ['hi'] * 300)"
    # No sample can finish, so only the interrupt can end the script.
    with frozen(*server.workers()):
        process = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True)
        eventually(waiting)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
        eventually(lambda: not waiting())
