"""Trains Claude Code, Codex and Vercel's AI SDK for a step each, and prints a line of JSON about each.

tests/client/test_programs.py runs this in a network that has only loopback.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import arbor
from tests import light_server, tiny
from tests.jobs import steps_of
from tests.servers import groups_of

ROOT = Path(__file__).parents[2]
MODULES = ROOT / ".venv-clients" / "programs" / "node_modules"
TASKS = ["Mend the failing test.", "Write a README for this project, with two examples."]
COMMAND = "echo $((6 * 7))-trips"
# Attention over the 27,000 tokens of Claude Code's prompt is slow on a CPU.
ONE_HEAD = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
# Each program's command, its tool for the shell, and that tool's argument.
PROGRAMS = {
    "claude": (f'{MODULES}/.bin/claude -p --allowedTools Bash -- "$task"', "Bash", "command"),
    "codex": (
        f'{MODULES}/.bin/codex exec --skip-git-repo-check --sandbox danger-full-access -- "$task"',
        "exec_command",
        "cmd",
    ),
    "vercel": ('node "$HOME/vercel_agent.mjs" "$task"', "shell", "command"),
}


def make_model(folder, tool, argument):
    """It calls the tool or answers, in Qwen3.5's format. Its tokenizer knows English, for short prompts."""
    texts = [file.read_text() for file in sorted((ROOT / "docs").glob("*.md"))]
    tokenizer = tiny.make_tokenizer(tiny.trl_template("qwen3_5_nothink"), texts, 4000)
    call = (
        f"<tool_call>\n<function={tool}>\n<parameter={argument}>\n{COMMAND}\n</parameter>\n</function>\n"
        "</tool_call>"
    )
    # Claude Code asks for reasoning, which the prompt then opens.
    stages = [["Let me see.\n</think>\n\n"]] if tool == "Bash" else []
    return tiny.make_scripted_model(
        folder,
        [*stages, [call, f"I will look.\n\n{call}", "It is all done."]],
        tokenizer=tokenizer,
        context=2**16,
        noise=0.3,
        **ONE_HEAD,
    )


def noting_refusals(make_server, refusals):
    """Notes every error but those that the training loop gets, as it does when it lets go of an ended run."""

    def make(*arguments):
        server = make_server(*arguments)
        app = server.config.app

        async def noting(scope, receive, send):
            async def note(message):
                if message.get("status", 200) >= 400 and not scope["path"].startswith("/v1/runs/"):
                    refusals.append([message["status"], scope["method"], scope["path"]])
                await send(message)

            await app(scope, receive, note)

        server.config.app = noting
        return server

    return make


def train(server, folder, name):
    command, *tool = PROGRAMS[name]
    # Each rollout works in a folder of its own, and gets a score that differs from the others'.
    agent = f'task=$(cat); cd "$ARBOR_EPISODE_FOLDER" && {command} < /dev/null >&2 && echo 0.$$'
    model = make_model(folder / name, *tool)
    options = {"steps": 1, "group_size": 4, "groups_per_step": 2, "concurrency": 2, "learning_rate": 1e-5}
    result = arbor.train(model, TASKS, agent, client=server.client, **options)
    return {
        "name": name,
        "left_out": result.left_out | result.failed,
        "steps": steps_of(server, result.job_id),
        "groups": [[item["calls"] for item in group["items"]] for group in groups_of(server, result.job_id)],
        "model": model,
    }


def main(folder, *names):
    (folder := Path(folder)).joinpath("node_modules").symlink_to(MODULES)
    shutil.copy(Path(__file__).with_name("vercel_agent.mjs"), folder)
    # The agents start login shells, which must not run this machine's own start-up files.
    os.environ["HOME"] = str(folder)
    light_server.http_server = noting_refusals(light_server.http_server, refusals := [])
    with light_server.LightServer(folder / "server") as server:
        for name in names:
            print(json.dumps(train(server, folder, name) | {"refusals": refusals}), flush=True)
            refusals.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
