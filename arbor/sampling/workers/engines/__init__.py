"""The programs that a worker can be. The rest of the server drives them all alike."""

from arbor.config.server import InferenceConfig
from arbor.processes.devices import Layout
from arbor.sampling.workers.engines.builtin import Builtin
from arbor.sampling.workers.engines.engine import Engine
from arbor.sampling.workers.engines.sglang import SGLang

# The fastest first. The built-in one serves anything, so it comes last.
ENGINES: list[type[Engine]] = [SGLang, Builtin]


def engines_for(config: InferenceConfig, layout: Layout) -> list[Engine]:
    """Those that the config allows here. A pool gets the first that has no objection to its workload."""
    if config.engine == "auto":
        kinds = [kind for kind in ENGINES if kind.suits(config, layout)] or [Builtin]
    else:
        kinds = [kind for kind in ENGINES if kind.name == config.engine]
    engines = [kind(config, layout) for kind in kinds]
    engines[0].warn_of_unused_settings()
    return engines
