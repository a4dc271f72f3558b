import time
from contextlib import closing

import pytest
from hypothesis import given, settings, strategies as st

from arbor.algorithms.rollouts import SampledTurn
from arbor.config.server import Limits
from arbor.errors import EpisodeIncomplete
from arbor.protocol.messages import Turn
from arbor.protocol.tokens import CHUNK_TOKENS, DistinctLinks, floats
from arbor.store.folders import Folders
from arbor.store.sample_table import Addition, NewSample, SampleTable


def table_in(folder, run="run", **limits):
    return closing(SampleTable(run, Folders(folder).samples(run), Folders(folder), Limits(**limits)))


def add(table, name, episode=None, prompt=(1, 2), asked_at=None):
    sample = SampledTurn(Turn.of(prompt, [3]), "stop", floats([-0.5]), 0)
    table.add([Addition([NewSample(name, b"", sample)], episode, asked_at or time.time())])


def test_samples_survive_a_restart_and_an_episode_is_whole_or_refused(tmp_path):
    with table_in(tmp_path, stored_samples=3) as table, table_in(tmp_path, "other") as other:
        add(other, "a", "e")
        for name, episode in [("a", "e"), ("b", None), ("c", "e"), ("d", None)]:
            add(table, name, episode)
    with table_in(tmp_path) as table, table_in(tmp_path, "other") as other:
        assert [name for name in "abcd" if table.by_id(name)] == ["b", "c", "d"]
        with pytest.raises(EpisodeIncomplete):
            table.by_episode("e", limit=9)
        (stored,) = other.by_episode("e", limit=9)
        assert (stored.sample.turn, stored.sample.logprobs.tolist()) == (Turn.of([1, 2], [3]), [-0.5])


def test_a_call_that_was_under_way_when_its_episode_was_posted_joins_no_episode(tmp_path):
    with table_in(tmp_path) as table:
        add(table, "first", "e")
        asked_at = time.time()
        table.end_episodes(["e"], table.newest())
        add(table, "straggler", "e", asked_at=asked_at)
        assert [each.number for each in table.by_episode("e", limit=9)] == [1]
        add(table, "afresh", "e")
        assert [each.number for each in table.by_episode("e", limit=9)] == [3]


def test_samples_keep_to_their_bytes(tmp_path):
    with table_in(tmp_path, sample_bytes=2**18) as table:
        for number in range(200):
            add(table, str(number), prompt=[number] * 4000)
        assert table.by_id("199")
        assert not table.by_id("100")
    assert Folders(tmp_path).samples("run").stat().st_size < 2**19


def test_episodes_that_are_never_posted_leave_room_for_samples(tmp_path):
    with table_in(tmp_path, sample_bytes=200_000) as table:
        for number in range(3000):
            add(table, str(number), episode=str(number))
        assert table.by_id("2900")


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.lists(st.integers(0, 1), max_size=4), min_size=1, max_size=12))
def test_the_tokens_that_stay_are_exactly_those_of_the_samples_that_stay(tmp_path_factory, paths):
    prompts = [[token for token in path for _ in range(CHUNK_TOKENS)] + [7] for path in paths]
    with table_in(tmp_path_factory.mktemp("samples"), stored_samples=3) as table:
        for number, prompt in enumerate(prompts):
            add(table, str(number), prompt=prompt)
        kept = [table.by_id(str(number)).sample.turn for number in range(len(prompts))[-3:]]
        assert [turn.prompt.tolist() for turn in kept] == prompts[-3:]
        stored = {key for (key,) in table._connection.execute("SELECT key FROM links")}
        assert stored == DistinctLinks(turn.tokens for turn in kept).links.keys()


def test_samples_that_are_added_together_share_their_tokens_and_free_them_all(tmp_path):
    def addition(name, tokens):
        return Addition([NewSample(name, b"", SampledTurn(Turn.of(tokens, [1]), "stop"))], name, time.time())

    # Some sequences end where others go on, so a chunk is both held by a sample and continued by a link.
    lengths = [127, 255, 127, 400, 255, 600] * 20
    with table_in(tmp_path, stored_samples=len(lengths)) as table:
        table.add([addition(f"s{n}", (([5] * 127 + [1]) * 5)[:size]) for n, size in enumerate(lengths)])
        assert [
            table.by_episode(f"s{n}", 9)[0].sample.turn.prompt_length for n in range(len(lengths))
        ] == lengths
        table.add([addition(f"later{n}", [9]) for n in range(len(lengths))])
        assert table._connection.execute("SELECT count(*), sum(users) FROM links").fetchone() == (
            1,
            len(lengths),
        )
