"""The programs that a worker can be. The rest of the server drives them all alike."""

from arbor.config.server import InferenceConfig
from arbor.processes.devices import Layout
from arbor.sampling.workers.engines.builtin import Builtin
from arbor.sampling.workers.engines.engine import Engine
from arbor.sampling.workers.engines.sglang import SGLang

# `auto` takes the first that suits the machine. The built-in one suits any, so it comes last.
ENGINES: list[type[Engine]] = [SGLang, Builtin]


def choose_engine(config: InferenceConfig, layout: Layout) -> Engine:
    if config.engine == "auto":
        chosen = next(engine for engine in ENGINES if engine.suits(config, layout))
    else:
        chosen = next(engine for engine in ENGINES if engine.name == config.engine)
    return chosen(config, layout)
