"""Unchanged agents in the real frameworks, and the distribution that has only the client."""

import json
import os
import runpy
import subprocess
import tomllib
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, pre_tokenizers

import arbor
from tests import tiny
from tests.jobs import steps_of
from tests.servers import groups_of

pytestmark = pytest.mark.clients

ROOT = Path(__file__).parents[2]
AGENTS, CLIENT_ONLY, WITH_CLI = (
    ROOT / ".venv-clients" / name for name in ("agents", "client-only", "client-with-cli")
)
NAMES = ["anthropic"] + [
    f"{framework}-{route}"
    for framework in ("openai_agents", "langchain", "pydantic_ai")
    for route in ("chat", "responses")
]
NO_TRACING = {"LANGSMITH_TRACING": "false"}
# Arbor must turn the Agents SDK's tracing off. Should it fail to, an upload meets this closed port.
NO_TRACING |= {"HTTPS_PROXY": "http://127.0.0.1:1", "OPENAI_API_KEY": ""}
NO_TRACING |= dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"], "http://127.0.0.1:1")


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture(scope="module")
def model(server, tmp_path_factory):
    """It is random, and its own template has no tools."""
    folder = str(tiny.make_model(tmp_path_factory.mktemp("agent"), max_position_embeddings=2**14))
    run = server.client.start_run(folder, lora=True)
    yield folder
    run.cancel()


def run_in(environment, *command, **arguments):
    program, *words = map(str, command)
    env = os.environ | NO_TRACING | ({"PYTHONPATH": str(ROOT)} if environment == AGENTS else {})
    return subprocess.run(
        [environment / "bin" / program, *words],
        capture_output=True,
        text=True,
        env=env,
        timeout=600,
        **arguments,
    )


@pytest.fixture(scope="module")
def results(server, model):
    done = run_in(
        AGENTS, "python", Path(__file__).with_name("framework_agents.py"), server.url, model, *NAMES
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return {each["name"]: each | {"log": done.stderr} for each in map(json.loads, done.stdout.splitlines())}


@pytest.mark.parametrize("name", NAMES)
def test_a_typed_agent_with_tools_trains_on_exactly_what_it_sampled(server, results, name):
    result = results[name]
    assert result["left_out"] == {}, result["log"][-5000:]
    rollouts = [rollout for group in groups_of(server, result["job_id"]) for rollout in group["items"]]
    for rollout in rollouts:
        assert rollout["reward"] == sum(call["completion_tokens"] for call in rollout["calls"])
    assert any("<tool_response>\nIt is sunny" in rollout["calls"][-1]["prompt"] for rollout in rollouts)
    (step,) = steps_of(server, result["job_id"])
    assert step["logprob_gap"] < 1e-4
    assert step["grad_norm"] > 0


def test_the_example_agent_trains(server, model):
    done = run_in(AGENTS, "python", ROOT / "examples" / "agent.py", model, 0, server.url)
    assert done.returncode == 0, done.stderr[-5000:]
    assert done.stdout.splitlines()[-1].startswith("{0: 0.0} /")


def test_the_example_coding_agent_is_scored_by_its_tests(server, tmp_path):
    write = {"name": "write_solution", "arguments": {"code": "def f(x):\n    return x + 7\n"}}
    calls = "\n".join(
        f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
        for call in (
            write,
            {"name": "run_tests", "arguments": {}},
            {"name": "read_solution", "arguments": {}},
        )
    )
    # The first call is forced, and a grammar allows no added token, so the calls are an ordinary one.
    state = json.loads(tiny.make_tokenizer().backend_tokenizer.to_str())
    ((spelled, _),) = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(calls)
    state["model"]["vocab"][spelled] = tiny.VOCABULARY
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(state)),
        eos_token="<|im_end|>",
        chat_template=tiny.trl_template("qwen3"),
    )
    model = tiny.make_scripted_model(tmp_path, [[tiny.VOCABULARY]], tokenizer=tokenizer)
    example = runpy.run_path(ROOT / "examples" / "coding_agent.py")
    tasks = [task for task in example["tasks"] if task["goal"] in ("x plus 7", "x times 7")]
    report = arbor.evaluate(model, tasks, example["rollout"], client=server.client)
    assert report.models[0].score == 0.5


def test_the_client_alone_is_small_and_trains_on_a_server(server, llama, tmp_path):
    files = [file for file in (CLIENT_ONLY / "lib").rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) < 30e6
    assert not any(part in ("torch", "numpy", "pydantic") for file in files for part in file.parts)
    script = (
        "import arbor, sys; print(arbor.__file__, arbor.train(sys.argv[1], ['hi'], lambda task, episode: "
        "len(episode.sample(task, max_tokens=4).text), steps=1, client=arbor.Client(sys.argv[2])).job_id)"
    )
    done = run_in(CLIENT_ONLY, "python", "-c", script, llama, server.url, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    file, job_id = done.stdout.split()
    assert file.startswith(str(CLIENT_ONLY))
    assert steps_of(server, job_id)[0]["grad_norm"] > 0
    assert "extra `cli`" in run_in(CLIENT_ONLY, "arbor", "train").stderr


def test_the_clients_command_trains_on_a_server_and_says_what_needs_the_rest(server, llama, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "hi"}\n')
    (tmp_path / "score.py").write_text(
        "def length(completions, **_):\n    return list(map(len, completions))"
    )
    train = ["arbor", "train", "--model", llama, "--data", "tasks.jsonl", "--reward", "score.py:length"]
    options = ["--steps", 1, "-o", "max_completion_length=4"]
    assert run_in(WITH_CLI, *train, *options, "--url", server.url, cwd=tmp_path).returncode == 0
    for command in (
        train,
        ["arbor", "serve"],
        ["arbor", "runs"],
        ["python", "-c", "import arbor; arbor.init()"],
    ):
        assert "only its client is installed" in run_in(WITH_CLI, *command, cwd=tmp_path).stderr


def test_the_two_distributions_agree():
    whole, client = (
        tomllib.loads((ROOT / path).read_text())["project"]
        for path in ("pyproject.toml", "client/pyproject.toml")
    )
    assert (client["version"], client["scripts"]) == (whole["version"], whole["scripts"])
    assert set(client["dependencies"]) < set(whole["dependencies"])
    for extra in ("dspy", "reasoning-gym", "textarena", "verifiers"):
        assert client["optional-dependencies"][extra] == whole["optional-dependencies"][extra]
