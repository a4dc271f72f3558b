"""The `arbor` command. Each command imports what it needs, so that help and mistakes come back at once."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from arbor.config.loading import load_config
from arbor.config.server import DEFAULT_PORT, DType
from arbor.errors import ArborError
from arbor.processes.devices import detect_hardware
from arbor.processes.garbage import begin_imports

app = typer.Typer(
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


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except ArborError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = DEFAULT_PORT,
    config: ConfigFile = None,
    storage: StorageFolder = None,
) -> None:
    """Run the server."""
    with _plain_errors():
        settings = load_config(config, storage)
        begin_imports()
        with ThreadPoolExecutor() as threads:
            # This takes seconds, so it begins before the server's modules are imported.
            hardware = None if settings.ray else threads.submit(detect_hardware)
            from arbor.cli.server import run_server

            run_server(settings, host, port, hardware)


@app.command()
def doctor(config: ConfigFile = None) -> None:
    """Say what this machine has, what the server would use, and what to install."""
    with _plain_errors():
        settings = load_config(config)
        from arbor.cli.diagnosis import diagnose

        for line in diagnose(settings):
            typer.echo(line)


@app.command()
def runs(
    job_id: Annotated[str | None, typer.Argument(help="A run to show, by its id or a part of it.")] = None,
    config: ConfigFile = None,
    storage: StorageFolder = None,
) -> None:
    """List the runs in a storage, or show one. No server is needed."""
    from arbor.cli.stored_runs import StoredRuns

    with _plain_errors():
        stored = StoredRuns(load_config(config, storage).storage_path)
        stored.show(job_id) if job_id else stored.show_all()


@app.command()
def export(
    source: Annotated[str, typer.Argument(help="A run's id, or a checkpoint's folder or tinker:// path.")],
    destination: Annotated[Path, typer.Argument(help="A new folder.")],
    checkpoint: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of the run's.", show_default="the newest")
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge an adapter into its base model.")] = False,
    dtype: Annotated[
        DType, typer.Option(help="Of a whole model. bfloat16 rounds small updates away.")
    ] = "float32",
    config: ConfigFile = None,
    storage: StorageFolder = None,
) -> None:
    """Write a checkpoint as an adapter or a whole model, with its tokenizer."""
    from arbor.cli.exporting import export_checkpoint, find_checkpoint

    with _plain_errors():
        (settings := load_config(config, storage)).share_hub_cache()
        folder = find_checkpoint(source, checkpoint, settings.storage_path)
        typer.echo(f"Wrote {export_checkpoint(folder, destination, merge, dtype)} to {destination}")


@app.command()
def demo(config: ConfigFile = None, storage: StorageFolder = None) -> None:
    """Train a small model on a small task, and show that it learned."""
    from arbor.cli.learning_demo import run_demo

    with _plain_errors():
        run_demo(config, storage)
