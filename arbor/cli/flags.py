"""Turning the flags of `arbor train` and `arbor eval` into the arguments of their Python functions."""

import importlib.util
import json
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from arbor.client.client import Client
from arbor.client.own_server import connected
from arbor.errors import InvalidInput


def with_options(from_flags: dict[str, Any], pairs: list[str]) -> dict[str, Any]:
    """All arguments: those that have flags of their own, and those given with `--option`."""
    options = dict(from_flags)
    for pair in pairs:
        key, equals, value = pair.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or key in (*from_flags, "model", "models"):
            raise InvalidInput(
                f"--option takes KEY=VALUE, for a key that has no flag of its own, not {pair!r}"
            )
        options[key] = value
        with suppress(ValueError):
            options[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return options


def read_scoring(
    rewards: list[str] | None,
    rollout: str | None,
    agent: str | None,
    env: str | None,
    data: Path | None,
    needs_tasks: bool = True,
) -> dict[str, Any]:
    if sum(map(bool, (rollout, agent, env))) > 1 or (data and env) or (needs_tasks and not (data or env)):
        raise InvalidInput(
            "give --data with at most one of --rollout and --agent, or give --env in their place"
        )
    return {
        "tasks": data,
        "reward": list(map(_load_function, rewards)) if rewards else None,
        "rollout": _load_function(rollout) if rollout else agent,
        "env": env,
    }


def read_server(url: str | None, config: Path | None, storage: Path | None) -> dict[str, Any]:
    """The arguments for the server at `url`, or else for the one that uses the storage, or for a new one."""
    if url and (config or storage):
        raise InvalidInput("--storage and --arbor-config are for the command's own server, not for --url")
    # Treat SIGTERM and SIGHUP as Ctrl-C, so that the command cleans up. Under nohup, SIGHUP stays ignored.
    for name in ("SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if not url:
        from arbor.config.loading import load_config  # With --url, the client's package alone will do.
        from arbor.store.presence import server_url

        url = server_url(load_config(config, storage).storage_path)
    paths = {"storage_path": storage, "config_path": config}
    return {"client": Client(url), **dict.fromkeys(paths)} if url else {"client": None, **paths}


def client_of(url: str | None, config: Path | None, storage: Path | None) -> AbstractContextManager[Client]:
    return connected(**read_server(url, config, storage))


def _load_function(address: str) -> Callable[..., Any]:
    file, _, name = address.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not file or not path.is_file():
        raise InvalidInput(f"{address!r} must be FILE.py:NAME, of a file that exists")
    if not callable(function := getattr(_import_file(path), name, None)):
        raise InvalidInput(f"{file} has no function named {name!r}")
    return function  # type: ignore[no-any-return]


@cache
def _import_file(path: Path) -> ModuleType:
    """Import a user's file. The modules beside it become importable, as when Python runs the file."""
    spec = importlib.util.spec_from_file_location(f"arbor_user_{path.stem}", path)
    if not spec or not spec.loader:
        raise InvalidInput(f"{path} is not a Python file")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
