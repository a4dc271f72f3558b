"""Claude Code, Codex CLI and Vercel's AI SDK, unchanged, with nothing but `episode.env` to go by."""

import json
import os
import re
import subprocess
import sys

import pytest
import transformers

from tests.client.real_agents import PROGRAMS, ROOT

pytestmark = pytest.mark.clients

OFF_THE_NETWORK = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# The user's own settings, which must not lead an agent away from its episode.
ELSEWHERE = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_AUTH_TOKEN": "the user's own"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    command = [*OFF_THE_NETWORK, sys.executable, "-m", "tests.client.real_agents", folder, *PROGRAMS]
    env = os.environ | ELSEWHERE
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-5000:]
    return {each["name"]: each | {"log": done.stderr} for each in map(json.loads, done.stdout.splitlines())}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_uses_a_tool_and_trains_on_what_it_sampled(results, name):
    result = results[name]
    assert (result["left_out"], result["refusals"]) == ({}, []), result["log"][-5000:]
    rollouts = [calls for group in result["groups"] for calls in group]
    assert any("42-trips" in calls[-1]["prompt"] for calls in rollouts)
    assert not re.search('"name": "(WebSearch|web_search)"', rollouts[0][0]["prompt"])
    (step,) = result["steps"]
    assert step["logprob_gap"] < 1e-3
    assert step["grad_norm"] > 0


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_two_tasks_share_most_of_their_first_prompts(results, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(results[name]["model"])
    first, second = (tokenizer.encode(group[0][0]["prompt"]) for group in results[name]["groups"][:2])
    assert first != second
    assert len(os.path.commonprefix([first, second])) >= 0.85 * max(len(first), len(second))  # noqa: RUF071
