"""The inference engines that a worker can run. The rest of the server drives them all in the same way."""

from arbor.config.server import InferenceConfig
from arbor.processes.devices import Layout
from arbor.sampling.workers.engines.builtin import Builtin
from arbor.sampling.workers.engines.engine import Engine
from arbor.sampling.workers.engines.sglang import SGLang

# The engines in order of preference, fastest first. The built-in engine can serve anything, and is last.
ENGINES: list[type[Engine]] = [SGLang, Builtin]


def engines_for(config: InferenceConfig, layout: Layout) -> list[Engine]:
    """The engines that the config allows on these devices, in order of preference."""
    if config.engine == "auto":
        kinds = [kind for kind in ENGINES if kind.suits(config, layout)] or [Builtin]
    else:
        kinds = [kind for kind in ENGINES if kind.name == config.engine]
    engines = [kind(config, layout) for kind in kinds]
    engines[0].warn_of_unused_settings()
    return engines
