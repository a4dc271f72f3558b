"""The code in the README and the guides runs as it is written, but for a tiny model and fewer steps."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import arbor
from scripts.option_tables import PAGE, with_tables
from tests import tiny

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks_of(page):
    return re.findall(r"```(?:python|sh)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    readme, pages = ROOT / "README.md", list((ROOT / "docs").glob("*.md"))
    for page in [readme, ROOT / "CHANGELOG.md", *pages]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []


def test_the_readme_opens_with_an_agent_that_trains(server, llama, monkeypatch):
    monkeypatch.setattr("arbor.processes.embedded.running", lambda: {"base_url": server.url})
    exec(blocks_of("README.md")[0].replace(MODEL, llama).replace("steps=10", "steps=2"), names := {})
    result = names["result"]
    assert isinstance(result, arbor.TrainingResult)
    assert (Path(result.model, "adapter_config.json").is_file(), result.left_out) == (True, {})
    assert server.client.get_run(result.job_id).status().metrics["grad_norm"] > 0


def test_the_page_on_agents_trains_one_that_calls_its_tool(server, tmp_path, monkeypatch):
    monkeypatch.setattr("arbor.processes.embedded.running", lambda: {"base_url": server.url})
    model = tiny.make_scripted_model(tmp_path, [["Rome, Oslo, Lima, Paris, Tokyo or Cairo", "Nowhere"]])
    code = blocks_of("docs/agents.md")[0].replace(MODEL, model).replace("steps=10", "steps=1")
    exec(code.replace("max_tokens=32", "max_tokens=100"), names := {})  # Its tokens are letters.
    result = names["result"]
    assert (result.left_out, list(result.scores)) == ({}, [0, 1])
    assert server.client.get_run(result.job_id).status().metrics["grad_norm"] > 0


def test_the_page_on_agents_trains_against_a_simulated_user(server, tmp_path, monkeypatch):
    monkeypatch.setattr("arbor.processes.embedded.running", lambda: {"base_url": server.url})
    model = tiny.make_scripted_model(tmp_path, [["Sorry.", "No."]])
    (code,) = (block for block in blocks_of("docs/agents.md") if "episode.helper" in block)
    exec(code.replace(MODEL, model).replace("steps=5", "steps=1"), names := {})
    assert names["result"].left_out == {}
    assert server.client.get_run(names["result"].job_id).status().metrics["grad_norm"] > 0


def test_the_page_on_rewards_trains_with_each_signal(server, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("arbor.processes.embedded.running", lambda: {"base_url": server.url})
    tiny.make_adapter(tmp_path / "teacher", llama)
    names = {"arbor": arbor, "client": server.client, "model": llama, "teacher": tmp_path / "teacher"}
    functions, calls, replies, teacher, hint, judge = (
        block.replace("steps=10", "steps=1") for block in blocks_of("docs/rewards.md")
    )
    exec(functions.replace("max_completion_length=64", "max_completion_length=4, steps=1"), names)
    for block, metric in [(calls, "reward"), (teacher, "teacher_kl"), (hint, "teacher_kl")]:
        exec(block, names)
        assert names["result"].left_out == {}
        assert metric in server.client.get_run(names["result"].job_id).status().metrics
    exec(replies, names)
    assert names["run"].terminate().metrics["grad_norm"] > 0
    critic = tiny.make_model(tmp_path / "critic", max_position_embeddings=16384)
    names |= {"judge_model": str(critic), "judge_url": server.url}
    exec(judge.replace("steps=1", "steps=1, group_size=2, groups_per_step=1"), names)
    assert "client/reward/judge" in server.client.get_run(names["result"].job_id).status().metrics


def test_the_page_on_evaluating_compares_two_models(server, llama, monkeypatch, capsys):
    monkeypatch.setattr("arbor.processes.embedded.running", lambda: {"base_url": server.url})
    exec(re.sub(r"HuggingFaceTB/[\w-]+", llama, blocks_of("docs/evaluating.md")[0]), {})
    assert "model 2 against model 1: unclear" in capsys.readouterr().out


def test_the_page_on_your_own_loop_trains_samples_and_episodes(server, llama, monkeypatch):
    monkeypatch.setattr("arbor.init", lambda: {"base_url": server.url})
    loop, episodes, *_ = blocks_of("docs/own-loop.md")
    exec(loop.replace(MODEL, llama), names := {})
    assert (names["run"].status().state, names["run"].status().step) == ("succeeded", 3)
    with names["client"].start_run(llama, lora=True, max_completion_length=4) as run:
        exec(episodes, {"run": run})
    assert run.status().groups["trained"] == 1


@pytest.mark.parametrize("model", [None, pytest.param(MODEL, marks=pytest.mark.long)], ids=["tiny", "real"])
def test_the_page_on_serving_goes_round_the_whole_circle(server, model, tmp_path, monkeypatch):
    monkeypatch.setattr("arbor.init", lambda: {"base_url": server.url})
    model = model or tiny.make_scripted_model(tmp_path, [["Rome", "It is Rome", "I do not know"]])
    names, versions = {}, []
    for block in blocks_of("docs/serving.md")[:5]:
        exec(block.replace(MODEL, model), names)
        versions.append(server.client.sample("travel", "hello", max_tokens=1)[0].alias_version)
    history = names["alias"].history
    assert versions == [1, 1, 1, 2, 1]
    assert ([event["action"] for event in history], history[1]["gate"]["verdict"]) == (
        ["promoted", "promoted", "rolled_back"],
        "better",
    )
    names["candidate"].delete()
    server.client.delete_alias("travel")


@pytest.mark.faults
def test_the_tutorial_goes_from_a_file_to_an_exported_model(tmp_path, monkeypatch, capsys):
    model = tiny.make_scripted_model(tmp_path / "model", [["Rome", "Paris", "Berlin"]])
    tasks, reward, train, export, use, later = blocks_of("docs/tutorial.md")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    exec(tasks, {})
    Path("reward.py").write_text(reward)
    for command in (
        train.replace(MODEL, model).replace("--steps 10", "--steps 2"),
        export,
        later.splitlines()[0],
    ):
        done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-3000:]
    assert "cities" in done.stdout
    exec(use, {})
    assert capsys.readouterr().out.strip() in ("Rome", "Paris", "Berlin")
    assert Path("my-model", "model.safetensors").is_file()


def test_the_tables_of_options_are_those_of_the_code():
    assert with_tables(PAGE.read_text()) == PAGE.read_text(), "run python -m scripts.option_tables"


def test_every_message_that_troubleshooting_quotes_is_in_the_code():
    nodes = (
        node for file in (ROOT / "arbor").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))
    )
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    messages = re.findall(r"`(.*?)`", " ".join(cells))
    assert messages
    assert [message for message in messages if message not in texts] == []
