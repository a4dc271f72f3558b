"""The `arbor` command. Subcommands import their modules late, so that help and usage errors are instant."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

try:
    import typer
    from typer.core import TyperGroup
except ModuleNotFoundError:
    raise SystemExit(
        "Error: with only Arbor's client installed, this command needs its extra `cli`"
    ) from None

from arbor.config.basics import DEFAULT_PORT, DType, Requirement
from arbor.errors import ArborError, InvalidInput, needing_the_server
from arbor.processes.garbage import begin_imports

if TYPE_CHECKING:
    from arbor.config.server import ServerConfig


class _CommandsWithPlainErrors(TyperGroup):
    """Reports an ArborError from any command as one line, instead of as a traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            with needing_the_server("this command"):
                return super().invoke(ctx)
        except ArborError as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from None


app = typer.Typer(
    cls=_CommandsWithPlainErrors,
    help="Online reinforcement learning for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[
    Path | None, typer.Option("--arbor-config", metavar="FILE", help="A YAML config file.")
]
StorageFolder = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where runs are kept.", show_default="~/.arbor")
]


def _load_config(file: Path | None, storage: Path | None = None) -> "ServerConfig":
    from arbor.config.loading import load_config

    return load_config(file, storage)


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = DEFAULT_PORT,
    config: ConfigFile = None,
    storage: StorageFolder = None,
) -> None:
    """Run the server."""
    from arbor.processes.forking import ThisMachine
    from arbor.processes.sites import raise_limit_on_open_files

    # Arbor does not use this variable, and importing FastAPI fails if it names an uninstalled propagator.
    os.environ.pop("OTEL_PROPAGATORS", None)
    begin_imports()
    raise_limit_on_open_files()
    # Importing torch takes seconds, so the machine does that while the server's modules are being imported.
    with closing(ThisMachine()) as machine:
        settings = _load_config(config, storage)
        from arbor.cli.server import run_server

        run_server(settings, host, port, machine)


DataFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Tasks: JSONL, JSON, CSV or Parquet.")]
Rewards = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE.py:NAME", help="A reward function as TRL takes it, or a judge."),
]
Rollout = Annotated[
    str | None, typer.Option(metavar="FILE.py:NAME", help="A function of a task and an episode.")
]
Agent = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="Reads a task as JSON, and prints a score last.")
]
Environment = Annotated[str | None, typer.Option(metavar="NAME", help="Such as reasoning-gym:chain_sum.")]
OtherArguments = Annotated[
    list[str] | None,
    typer.Option(
        "--option", "-o", metavar="KEY=VALUE", help="Any other argument that Python takes, or an option."
    ),
]
ServerUrl = Annotated[str | None, typer.Option(help="A server to use, instead of starting one.")]


@app.command()
def train(
    model: Annotated[str, typer.Option(help="A hub name, or a model's or a checkpoint's folder.")],
    data: DataFile = None,
    reward: Rewards = None,
    rollout: Rollout = None,
    agent: Agent = None,
    env: Environment = None,
    logs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Conversations, each with a reward or a label.")
    ] = None,
    validation: Annotated[Path | None, typer.Option(metavar="FILE", help="Held-out tasks.")] = None,
    steps: Annotated[
        int | None,
        typer.Option(help="Train until the run has so many.", show_default="100, or what --logs need"),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The same name goes on in the same run.")] = None,
    option: OtherArguments = None,
    url: ServerUrl = None,
    config: ConfigFile = None,
    storage: StorageFolder = None,
) -> None:
    """Train a model on a dataset, an agent, an environment or logs."""
    from arbor.cli import flags
    from arbor.client.training.train import train

    own = {"validation": validation, "steps": steps, "name": name} | flags.read_server(url, config, storage)
    own |= flags.read_scoring(reward, rollout, agent, env, data, needs_tasks=not logs) | {"logs": logs}
    result = train(model, **flags.with_options(own, option or []))
    typer.echo(f"Run: {result.job_id}\nModel: {result.model}")


@app.command("eval")
def evaluate(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Hub names, folders or runs. The first is the baseline."),
    ],
    data: DataFile = None,
    reward: Rewards = None,
    rollout: Rollout = None,
    agent: Agent = None,
    env: Environment = None,
    samples: Annotated[int, typer.Option(metavar="K", help="Rollouts of each task.")] = 1,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Break the scores down by this.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole report as JSON.")] = False,
    option: OtherArguments = None,
    url: ServerUrl = None,
    config: ConfigFile = None,
    storage: StorageFolder = None,
) -> None:
    """Score models on a dataset, an agent or an environment, and say whether they beat the first."""
    from arbor.cli import flags
    from arbor.client.evaluation.evaluate import evaluate

    # Whatever the server or the user's code prints must not end up in the report.
    with redirect_stdout(sys.stderr):
        own = {"samples": samples, "by": by} | flags.read_server(url, config, storage)
        own |= flags.read_scoring(reward, rollout, agent, env, data)
        report = evaluate(models, **flags.with_options(own, option or []))
    typer.echo(report.to_json() if as_json else report)


AliasName = Annotated[
    str, typer.Argument(metavar="ALIAS", help="The name that applications give as `model`.")
]


@app.command()
def promote(
    alias: AliasName,
    model: Annotated[str, typer.Argument(help="A hub name, a folder, a run, or ALIAS@VERSION.")],
    data: DataFile = None,
    reward: Rewards = None,
    rollout: Rollout = None,
    agent: Agent = None,
    env: Environment = None,
    require: Annotated[
        Requirement | None,
        typer.Option(help="Of the evaluation, if there are tasks.", show_default="not_worse"),
    ] = None,
    option: OtherArguments = None,
    url: ServerUrl = None,
    config: ConfigFile = None,
    storage: StorageFolder = None,
) -> None:
    """Serve a model under an alias. Given tasks, do so only if it does well enough on them."""
    from arbor.cli import flags

    scoring = flags.read_scoring(reward, rollout, agent, env, data, needs_tasks=False)
    gate = flags.with_options(scoring | {"require": require}, option or [])
    with flags.client_of(url, config, storage) as client:
        promoted = client.promote(
            alias, model, **{key: each for key, each in gate.items() if each is not None}
        )
    typer.echo(promoted.summary)


@app.command()
def rollback(
    alias: AliasName, url: ServerUrl = None, config: ConfigFile = None, storage: StorageFolder = None
) -> None:
    """Undo an alias's latest promotion."""
    from arbor.cli import flags

    if storage and not storage.expanduser().is_dir():
        raise InvalidInput(f"there is no storage {storage}")
    with flags.client_of(url, config, storage) as client:
        typer.echo(client.roll_back(alias).summary)


@app.command()
def doctor(
    model: Annotated[
        str | None,
        typer.Option(help="Say whether this hub name or folder would train. It needs only config.json."),
    ] = None,
    gpus: Annotated[
        str | None,
        typer.Option(
            metavar="COUNTxGIB", help="On recent NVIDIA GPUs, such as 2x24.", show_default="this machine"
        ),
    ] = None,
    lora: Annotated[bool, typer.Option("--lora", help="An adapter, instead of the full weights.")] = False,
    quantization: Annotated[
        str | None, typer.Option(metavar="nf4", help="An adapter on a base model in 4 bits.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(metavar="TOKENS", min=1, help="With rollouts of this length.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Give the answer for --model as JSON.")] = False,
    config: ConfigFile = None,
) -> None:
    """Say what this machine has and what to install, or whether a model would fit."""
    settings = _load_config(config)
    options = {
        "lora": lora or bool(quantization),
        "quantization": quantization,
        "max_context_length": context,
    }
    asked = {name: value for name, value in options.items() if value}
    if model is not None:
        from arbor.cli.forecast import forecast_for

        settings.share_hub_cache()
        answer = forecast_for(settings, model, gpus, asked)
        lines: Iterable[str] = [json.dumps(vars(answer), indent=2)] if as_json else answer.lines()
    elif gpus is not None or asked or as_json:
        raise InvalidInput("--gpus, --lora, --quantization, --context and --json need --model")
    else:
        from arbor.cli.diagnosis import diagnose

        lines = diagnose(settings)
    for line in lines:
        typer.echo(line)


@app.command()
def runs(
    job_id: Annotated[
        str | None, typer.Argument(help="A run to show, by its name, its id or a part of that.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Give each run's state as JSON.")] = False,
    config: ConfigFile = None,
    storage: StorageFolder = None,
) -> None:
    """List the runs in a storage, or show one. No server is needed."""
    from arbor.cli.listing import show_runs

    show_runs(_load_config(config, storage).storage_path, job_id, as_json)


@app.command()
def delete(
    job_ids: Annotated[list[str], typer.Argument(metavar="RUN...", help="Whole ids or names.")],
    checkpoint: Annotated[
        str | None, typer.Option(metavar="NAME", help="Delete only this checkpoint.")
    ] = None,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Cancel a run that has not ended, and delete it.")
    ] = False,
    url: Annotated[str | None, typer.Option(help="A server, instead of a storage on this machine.")] = None,
    config: ConfigFile = None,
    storage: StorageFolder = None,
) -> None:
    """Delete runs, with all that is stored of them, or a checkpoint. It cannot be undone."""
    if url and (config or storage):
        raise InvalidInput("--storage and --arbor-config do not go with --url")
    from arbor.cli import deleting

    deleting.delete(job_ids, checkpoint, cancel, url, lambda: _load_config(config, storage))


@app.command()
def export(
    source: Annotated[str, typer.Argument(help="A run's id, or a checkpoint's folder or tinker:// path.")],
    destination: Annotated[Path, typer.Argument(help="A new folder or, with --rollouts, a new file.")],
    checkpoint: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Which of the run's checkpoints.", show_default="the best, or the newest"
        ),
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge an adapter into its base model.")] = False,
    dtype: Annotated[
        DType, typer.Option(help="Of a whole model. bfloat16 rounds small updates away.")
    ] = "float32",
    rollouts: Annotated[
        bool, typer.Option("--rollouts", help="Write the run's scored rollouts instead, as JSON lines.")
    ] = False,
    config: ConfigFile = None,
    storage: StorageFolder = None,
) -> None:
    """Write a checkpoint as an adapter or a whole model, with its tokenizer."""
    if rollouts:
        if checkpoint or merge or dtype != "float32":
            raise InvalidInput("--checkpoint, --merge and --dtype are for weights, not for --rollouts")
        from arbor.cli.rollouts import export_rollouts

        lines = export_rollouts(source, destination, _load_config(config, storage))
        typer.echo(f"Wrote {lines} line(s) to {destination}")
        return
    from arbor.cli.exporting import export_checkpoint, find_checkpoint

    settings = _load_config(config, storage)
    settings.share_hub_cache()
    folder = find_checkpoint(source, checkpoint, settings.storage_path)
    typer.echo(f"Wrote {export_checkpoint(folder, destination, merge, dtype)} to {destination}")


@app.command()
def demo(config: ConfigFile = None, storage: StorageFolder = None) -> None:
    """Train a small model on a small task, and show that it learned."""
    from arbor.cli.learning_demo import run_demo

    run_demo(config, storage)
