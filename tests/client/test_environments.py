"""Environments by name, with the real libraries. Each has a client-only install of its own."""

import inspect
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from arbor.client.environments import load_environment
from arbor.errors import InvalidInput
from tests import tiny

pytestmark = pytest.mark.clients

ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).parent / "environment_fixtures"
EASY_SUMS = "reasoning-gym:chain_sum?max_terms=2&max_digits=1"
# It holds the answer to every easy sum, so it always earns partial credit.
EVERY_ANSWER = ",".join(map(str, range(-9, 19)))


@pytest.fixture(scope="module")
def model(server, tmp_path_factory):
    replies = [EVERY_ANSWER, "[5]", "[17]", "Rome"]
    model = tiny.make_scripted_model(tmp_path_factory.mktemp("player"), [replies])
    # While this run lives, so do the model's trainer and worker.
    run = server.client.start_run(model, lora=True)
    yield model
    run.cancel()


@pytest.fixture
def python_with(tmp_path):
    """Runs Python in a library's install, and fails if it, or a child, tries any host but this one."""

    def run(library, *arguments):
        folder = ROOT / ".venv-clients" / library
        # Python logs the hosts that it tries. Other programs, such as uv, are caught by a proxy.
        with socket.create_server(("127.0.0.1", 0)) as proxy:
            variables = {
                "HOME": str(folder / "home" if library == "verifiers" else tmp_path),
                "PATH": f"{folder / 'bin'}:{os.defpath}",
                "PYTHONPATH": f"{ROOT}:{FIXTURES}:{FIXTURES / 'loopback_only'}:{FIXTURES / 'pick_a_city'}",
                "HOSTS_LOG": str(log),
                "ALL_PROXY": f"http://127.0.0.1:{proxy.getsockname()[1]}",
                "NO_PROXY": "127.0.0.1",
            }
            command = [folder / "bin" / "python", *map(str, arguments)]
            done = subprocess.run(
                command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=300
            )
            proxy.setblocking(False)
            with pytest.raises(BlockingIOError):
                proxy.accept()
        assert {line.split()[1] for line in log.read_text().splitlines()} <= {"127.0.0.1"}
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    (log := tmp_path / "hosts").touch()
    return run


@pytest.fixture
def call_with(python_with):
    """Calls a function of this file in a library's install. Its arguments and result go as JSON."""

    def call(library, function, *arguments):
        # The result gets a line of its own, even if the library has printed half a line.
        ending = f"print('\\n' + json.dumps({function.__name__}(*json.loads({json.dumps(arguments)!r}))))"
        output = python_with(library, "-c", f"import json\n{inspect.getsource(function)}\n{ending}")
        return json.loads(output.splitlines()[-1])

    return call


def refusals(names):
    from arbor.client.environments import load_environment
    from arbor.errors import InvalidInput

    found = {}
    for name in names:
        try:
            load_environment(name)
            found[name] = "accepted"
        except InvalidInput as error:
            found[name] = str(error)
    return found


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gym:chain_sum", "'gym'; the choices are reasoning-gym, textarena, verifiers"),
        ("textarena", "names no environment"),
        ("textarena:Sudoku-v0?easy", "cannot read the settings 'easy'"),
    ],
)
def test_a_malformed_name_is_refused(name, message):
    with pytest.raises(InvalidInput, match=message):
        load_environment(name)


REFUSALS = {
    "reasoning-gym": {
        "reasoning-gym:sums": ["'sums'", "chain_sum, "],
        "reasoning-gym:chain_sum?terms=2": ["'terms'", "max_terms"],
        "reasoning-gym:chain_sum?max_terms=1": ["max_terms must be >= min_terms"],
        "reasoning-gym:word_ladder": ["accepted"],
        "textarena:GuessTheNumber-v0": ["extra `textarena`"],
    },
    "textarena": {
        "textarena:GuessTheNumber": ["'GuessTheNumber'", "GuessTheNumber-v0"],
        "textarena:GuessTheNumber-v0?highest=5": ["'highest'", "max_number"],
        "textarena:GuessTheNumber-v0?max_moves=0": ["max_moves must be"],
        "textarena:TicTacToe-v0": ["TicTacToe-v0 is not a game for one player"],
        # This one starts with a single player.
        "textarena:PublicGoodsGame-v0": ["PublicGoodsGame-v0 is not a game for one player"],
    },
    "verifiers": {
        "verifiers:pick-a-town": ["'pick-a-town' not found"],
        "verifiers:pick-a-city?taskset.count=2": ["'count'", "size"],
        "verifiers:pick-a-city?id=user-sim": ["assistant, user"],
        "verifiers:pick-a-city?traveller.client.base_url=nowhere://": [
            "'traveller.client.base_url' is refused"
        ],
        "verifiers:pick-a-city?traveller.model=other": ["'traveller.model' is refused"],
        "verifiers:pick-a-city?retries.max_retries=2": ["'retries.max_retries' is refused", "failed attempt"],
        'verifiers:pick-a-city?traveller.retries={"max_retries":2}': ["'traveller.retries' is refused"],
        "verifiers:pick-a-city?traveller.runtime.type=prime": ["traveller.runtime is the remote"],
        "verifiers:pick-a-city?taskset.task.tools.runtime.type=modal": ["tools.runtime is the remote"],
        'verifiers:pick-a-city?taskset.task.judges=[{"id":"reference"}]': ["judges.0 calls another model"],
        'verifiers:pick-a-city?taskset.task.judges=[{"id":"reference","base_url":"http://127.0.0.1"}]': [
            "accepted"
        ],
        "verifiers:pick-a-city?traveller.harness.id=bash": ["lets the model run commands"],
        "verifiers:pick-a-city?traveller.harness.id=bash&traveller.runtime.type=subprocess": ["accepted"],
        "verifiers:pick-a-city?traveller.harness.id=null": ["accepted"],
    },
}


@pytest.mark.parametrize("library", REFUSALS)
def test_what_cannot_work_is_refused_at_load_by_name(call_with, library):
    found = call_with(library, refusals, list(REFUSALS[library]))
    for name, parts in REFUSALS[library].items():
        assert all(part in found[name] for part in parts), (name, found[name])


def answer_sums(name, forms):
    from players import Scripted

    from arbor.client.environments import load_environment

    sums = load_environment(name + "&system_prompt=direct")

    def play(task, form="", is_validation=False):
        def reply(messages):
            first, sign, second = messages[-1]["content"].split()[-4:-1]
            return form.replace("N", str(int(first) + int(sign + second)))

        player = Scripted(reply, is_validation)
        return sums.rollout(task, player), player

    def questions(tasks):
        return [play(task)[1].messages[-1]["content"] for task in tasks]

    factors = load_environment("reasoning-gym:prime_factorization")
    return {
        "training": [play(sums.tasks[0], form)[0] for form in forms],
        "validation": [play(sums.validation[0], form, True)[0] for form in forms],
        "params": [play(sums.tasks[0], "", is_validation)[1].params for is_validation in (False, True)],
        "system": play(sums.tasks[0])[1].messages[0]["content"],
        "held_out": questions(sums.validation),
        "trained": questions(sums.tasks[:2000]),
        "unreadable": factors.rollout(factors.tasks[0], Scripted(lambda _: "no idea")),
    }


def test_answers_are_found_in_any_usual_form_and_validation_is_exact_and_held_out(call_with):
    right = [
        "N",
        " N\n",
        "So:\n<answer>N</answer> ok",
        "<think><answer>99</answer></think>N",
        "Hm.\nN",
        r"\boxed{N}.",
    ]
    report = call_with("reasoning-gym", answer_sums, EASY_SUMS, [*right, "N\n<answer>99</answer>", "It is N"])
    *whole, partial = report["training"]
    assert whole == [1] * len(right) + [0]
    assert 0 < partial < 1
    assert report["validation"] == [*whole, 0]
    assert report["params"] == [{}, {"temperature": 0}]
    assert report["system"].startswith("Answer the question directly.")
    # There are only 200 such sums, so another seed would not do.
    assert 32 <= len(set(report["held_out"])) == len(report["held_out"]) <= 64
    assert len(set(report["trained"])) == 200 - len(report["held_out"])
    assert not set(report["trained"]) & set(report["held_out"])
    assert report["unreadable"] == 0


def score_every_task(nonsense):
    """For each task, the least score of a right answer and the highest of nonsense."""
    from reasoning_gym.factory import DATASETS, create_dataset

    from arbor.client.environments.reasoning_gym import _defaults, _score

    scores = {}
    for name in set(DATASETS) - {"composite"}:
        # Some datasets take long to make at our size, but it is their config that would refuse it.
        if hasattr(config := DATASETS[name][1](**_defaults(name)), "validate"):
            config.validate()
        dataset = create_dataset(name, seed=0, size=5)
        entries = [dataset[index] for index in range(3)]
        # A few tasks have many solutions, and store none as their answer.
        right = [_score(dataset, entry["answer"], entry) for entry in entries if entry["answer"] is not None]
        wrong = [_score(dataset, reply, entry) for entry in entries for reply in nonsense]
        scores[name] = min(right, default=1), max(wrong)
    halting, puzzle = create_dataset("game_of_life_halting", seed=0), create_dataset("puzzle24")
    numbers = {"answer": "", "metadata": {"source_dataset": "puzzle24", "numbers": [1, 2, 4, 6]}}
    return (
        scores,
        [
            sorted(_score(halting, reply, halting[index]) for reply in ("true", "'False'"))
            for index in range(4)
        ],
        [_score(puzzle, reply, numbers) for reply in ("4*6*(2 - 1)", "4*6 + 1/2")],
    )


def test_every_reasoning_gym_task_takes_our_defaults_and_tells_nonsense_from_an_answer(call_with):
    scores, halting, puzzle = call_with("reasoning-gym", score_every_task, ["no idea", "NaN", "6+6+6+6"])
    assert len(scores) > 100
    assert not [name for name, (right, wrong) in scores.items() if not right == 1 > wrong]
    assert halting == [[0, 1]] * 4
    assert puzzle == [1, 0]


def slide_tiles():
    import random
    import sys
    from concurrent.futures import ThreadPoolExecutor

    from players import Scripted

    from arbor.client.environments import load_environment

    # 2048 draws a tile at every move.
    game = load_environment("textarena:2048-v0?max_moves=12")

    def play(seed):
        player = Scripted(lambda messages: ["[left]", "[down]", "[right]", "[up]"][len(messages) // 2 % 4])
        return game.rollout(seed, player), player.messages

    sys.setswitchinterval(1e-6)
    before, seeds = random.getstate(), list(game.tasks[:4])
    alone = [play(seed) for seed in seeds]
    with ThreadPoolExecutor(16) as threads:
        together = list(threads.map(play, seeds * 8))
    return alone, together, random.getstate() == before, set(game.tasks).isdisjoint(game.validation)


def test_a_seed_gives_one_game_under_many_threads_and_global_random_is_left_alone(call_with):
    alone, together, random_is_unchanged, disjoint = call_with("textarena", slide_tiles)
    assert together == alone * 8
    assert len({json.dumps(messages) for _, messages in alone}) == 4
    assert [message["role"] for message in alone[0][1]] == ["user", "assistant"] * 11 + ["user"]
    assert random_is_unchanged
    assert disjoint


def stop_early():
    import textarena
    from players import Scripted

    from arbor.client.environments import load_environment
    from arbor.errors import ContextOverflow

    def overflow(messages):
        if len(messages) > 1:
            raise ContextOverflow("too long")
        return "<think>Not [3].</think>10"

    own = textarena.make("GuessTheNumber-v0", max_number=1000)
    own.reset(num_players=1, seed=100)
    for move in ["[10]", "stop", "stop"]:
        own.step(move)
    name = "textarena:GuessTheNumber-v0?max_number=1000"
    return [
        own.close()[0][0],
        load_environment(name + "&max_moves=1").rollout(100, Scripted(overflow)),
        load_environment(name).rollout(100, Scripted(overflow)),
    ], load_environment("textarena:Countdown-v0").rollout(100, Scripted(lambda _: "pass"))


def test_a_game_that_runs_out_of_moves_or_context_scores_as_one_given_up(call_with):
    (given_up, *cut_short), countdown = call_with("textarena", stop_early)
    assert 0 < given_up < 1
    assert cut_short == [given_up] * 2
    # The library reports this one's score as text.
    assert 0 < countdown < 1


def train_and_record(name, url, model):
    """Each rollout's score, beside the score that the library itself gives the same replies."""
    from players import Recorded, library_score

    import arbor
    from arbor.client.environments import load_environment

    environment, records = load_environment(name), []

    def rollout(task, episode):
        score = environment.rollout(task, player := Recorded(episode))
        if not episode.is_validation:
            records.append((task, player, score))
        return score

    sizes = {"steps": 2, "group_size": 6, "groups_per_step": 2, "max_completion_length": 4}
    held_out = environment.validation[:2]
    result = arbor.train(
        model, environment.tasks, rollout, validation=held_out, client=arbor.Client(url), **sizes
    )
    return result.job_id, [
        [task, player.messages[0], len(player.replies), score, library_score(name, task, player)]
        for task, player, score in records
    ]


@pytest.mark.parametrize(
    ("name", "most_turns"), [(EASY_SUMS, 1), ("textarena:GuessTheNumber-v0?max_moves=3", 3)]
)
def test_training_is_rewarded_with_the_librarys_own_scores(call_with, server, model, name, most_turns):
    job_id, records = call_with(name.partition(":")[0], train_and_record, name, server.url, model)
    run = server.client.get_run(job_id).status()
    assert (run.state, run.step) == ("succeeded", 2)
    assert run.groups["trained"] > 0
    tasks, openings, turns, scores, own_scores = zip(*records, strict=True)
    assert scores == own_scores
    assert len(set(scores)) > 1
    assert max(turns) == most_turns
    assert len(set(zip(tasks, map(str, openings), strict=True))) == len(set(tasks)) < len(tasks)


def test_the_command_trains_on_a_name(python_with, server, model):
    flags = ["--model", model, "--env", EASY_SUMS + "&size=16", "--url", server.url, "--steps", 1]
    python_with("reasoning-gym", "-m", "arbor.cli", "train", *flags)
    run = server.client.list_runs()[0]
    assert (run.base_model, run.state, run.step) == (model, "succeeded", 1)


def train_on_cities(url, model):
    import asyncio

    from players import Scripted

    import arbor
    from arbor.client.environments import load_environment

    sizes = {"steps": 1, "group_size": 3, "groups_per_step": 1, "max_completion_length": 4}
    result = arbor.train(model, env="verifiers:pick-a-city", client=arbor.Client(url), **sizes)

    episode, failure = Scripted(None), None
    judged = load_environment("verifiers:pick-a-city?taskset.task.judge_in_code=true")
    with arbor.Client(url).start_run(model, lora=True) as run:
        episode.base_url, episode.model = (
            f"{url.removesuffix('v1/')}runs/{run.job_id}/episodes/judged/v1",
            run.model,
        )
        (episode.api_key,) = run.open_episodes(["judged"])
        try:
            asyncio.run(judged.rollout(judged.tasks[0], episode))
        except arbor.ArborError as error:
            failure = str(error)
        return result.job_id, list(result.scores.values()), failure, len(run.episode("judged"))


def test_verifiers_trains_on_this_machine_whatever_its_environment_asks_for(
    call_with, server, model, tmp_path
):
    job_id, scores, judges_failure, calls = call_with("verifiers", train_on_cities, server.url, model)
    run = server.client.get_run(job_id).status()
    assert (run.state, run.step) == ("succeeded", 1)
    possible = [2.04, 0.03, 0.04, len(EVERY_ANSWER) / 100]
    assert len(scores) == 2
    assert all(round(score, 2) in possible for score in scores)
    assert "Connection error" in judges_failure
    # The environment asks for retries, which would leave each failed attempt's call in the episode.
    assert calls == 1
    # The harness's processes were watched too: one for each rollout.
    assert len({line.split()[0] for line in (tmp_path / "hosts").read_text().splitlines()}) >= 7


def train_on_puzzles(url, model):
    import arbor

    sizes = {
        "steps": 1,
        "group_size": 2,
        "groups_per_step": 1,
        "max_replaced_groups": 0,
        "reward_timeout": 0.5,
    }
    result = arbor.train(model, env="reasoning-gym:puzzle24?size=4", client=arbor.Client(url), **sizes)
    return list(result.scores.values()), result.left_out


def test_an_answer_that_keeps_its_scorer_busy_scores_nothing(call_with, server, tmp_path_factory):
    model = tiny.make_scripted_model(tmp_path_factory.mktemp("power"), [["9**9**9"]])
    assert call_with("reasoning-gym", train_on_puzzles, server.url, model) == [[0, 0], {}]


def score_code_and_answers(sign):
    import inspect
    import re

    from reasoning_gym.factory import DATASETS, create_dataset

    from arbor.client.environments.reasoning_gym import _score

    program = f"open({sign!r}, 'w')"
    spelt = "+".join(f"chr({ord(letter)})" for letter in program)
    attacks = [
        program,
        f"exec({spelt})",
        f"[{program}]",
        f"3! + {program}",
        f"\u00a0{program}",
        f"S({program!r})",
    ]
    scores = {}
    for name, (kind, _) in DATASETS.items():
        if re.search(r"\b(eval|exec|parse_expr|sympify)\(\w*answer\)?", inspect.getsource(kind.score_answer)):
            dataset = create_dataset(name, seed=0, size=20)
            # A space keeps each right answer from merely equalling the stored one.
            right = [_score(dataset, entry["answer"] + " ", entry) for entry in dataset]
            exact = min(_score(dataset, entry["answer"], entry) for entry in dataset)
            scores[name] = exact, max(_score(dataset, attack, dataset[0]) for attack in attacks), min(right)
    return scores


def test_no_scorer_runs_an_answer_as_code_and_each_still_knows_a_right_one(call_with, tmp_path):
    scores = call_with("reasoning-gym", score_code_and_answers, str(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()
    assert len(scores) == 9
    assert all(exact == 1 and of_code <= 0.01 for exact, of_code, _ in scores.values())
    assert all(
        scores[name][2] == 1 for name in scores if re.search("integration|polynomial|countdown|24", name)
    )
