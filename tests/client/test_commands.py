"""An agent that is a shell command behaves as it does in a terminal, but for the user's key."""

import asyncio
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from arbor import Client
from arbor.client.rollouts.commands import command_rollout


def score_of(command, key=None):
    run = SimpleNamespace(_client=Client("http://127.0.0.1:9/v1", api_key=key))
    with tempfile.TemporaryDirectory() as folder:
        episode = SimpleNamespace(env={}, _run=run, _scratch_folder=lambda: Path(folder))
        return asyncio.run(asyncio.wait_for(command_rollout(command)({}, episode), 60))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets the guard adopt orphans")
def test_an_agent_sees_its_own_daemon_end():
    daemon = "daemon=$(sh -c 'sleep 600 >/dev/null & echo $!')"
    assert score_of(f"{daemon}; kill $daemon; while kill -0 $daemon; do sleep 0.1; done; echo 1") == 1


def test_an_agent_may_signal_its_whole_process_group():
    assert score_of("sleep 600 & trap '' TERM; kill 0; sleep 0.5; echo 1") == 1


def test_a_score_may_come_with_a_long_hint():
    assert len(score_of("""printf '{"reward": 1, "hint": "%020000d"}' 1""").hint) == 20_000


@pytest.mark.parametrize(
    ("key", "value", "is_passed"),
    [
        ("alices-key", "--api-key=alices-key", False),
        ("alices-key", '{"key": "alices-key"}', False),
        ("alices-key", "http://user:alices-key@host", False),
        ("test", "test\r", False),
        ("test", "tml-test", False),
        ("test", "http://user:test@host", False),
        ("test", "postgres://localhost/test", True),
        ("none", "none", True),
    ],
)
def test_an_agent_gets_every_variable_but_those_with_the_users_key(monkeypatch, key, value, is_passed):
    monkeypatch.setenv("SETTING", value)
    assert score_of('if [ -n "$SETTING" ]; then echo 1; else echo 0; fi', key) == is_passed
