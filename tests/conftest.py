import os

# Set before anything reads them. Tests contact nothing beyond loopback.
os.environ.update(
    HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", TOKENIZERS_PARALLELISM="false"
)
# Without a base URL of its own, a Tinker or Loops client would go to the hosted service.
os.environ.update(
    TINKER_TELEMETRY="0", TINKER_BASE_URL="http://127.0.0.1:1", LOOPS_BASE_URL="http://127.0.0.1:1"
)
os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT="", OTEL_EXPORTER_OTLP_TRACES_ENDPOINT="")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", RAY_USAGE_STATS_ENABLED="0")
# Tiny models gain nothing from threads, and tests run many processes at once.
os.environ["OMP_NUM_THREADS"] = "1"
# Triton's kernels then run on a CPU, in numpy.
os.environ["TRITON_INTERPRET"] = "1"

import functools
import signal
import sys
import tempfile

import pytest

from arbor.processes.garbage import begin_imports, end_imports
from tests import tiny
from tests.light_server import LightServer
from tests.servers import Server, post_group
from tests.tinkering import connect

# Its kernels need a GPU, yet older releases of transformers would call them for the expected values too.
sys.modules["fla"] = None
begin_imports()
# A shell's background job ignores Ctrl-C, and the scripts that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", DSPY_CACHEDIR=tempfile.mkdtemp(prefix="dspy-cache-"))
os.environ["WANDB_DATA_DIR"] = os.environ["WANDB_CACHE_DIR"] = tempfile.mkdtemp(prefix="wandb-")


def pytest_addoption(parser):
    parser.addoption("--real-processes", action="store_true", help="give tests of a light server a real one")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "server_type" in item.fixturenames:
            item.add_marker("light")
    end_imports()


@pytest.fixture(scope="session")
def server_type(request):
    """For tests that start many servers, trainers or workers, and are not about processes."""
    return Server if request.config.getoption("--real-processes") else LightServer


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny model of some kind."""
    return functools.cache(lambda kind: tiny.make_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def llama(tiny_model):
    return str(tiny_model("llama"))


def shared(server, llama):
    with server:
        # While this run lives, so does its trainer, and later LoRA runs start at once.
        post_group(server.client.start_run(llama, lora=True, groups_per_step=1))
        yield server


@pytest.fixture(scope="session")
def server(tmp_path_factory, llama):
    """The real server that most tests share."""
    yield from shared(Server(tmp_path_factory.mktemp("server")), llama)


@pytest.fixture(scope="session")
def light_server(server_type, tmp_path_factory, llama):
    """A module that trains other models, or full weights, takes this as its `server`."""
    yield from shared(server_type(tmp_path_factory.mktemp("light")), llama)


@pytest.fixture
def fast_paths(monkeypatch):
    """A CPU takes the paths of a GPU."""
    from tests import fast

    fast.turn_on(monkeypatch)


@pytest.fixture
def start_run(server, llama):
    """Starts LoRA runs on the shared server, and cancels them afterwards."""
    runs = []

    def start(**options):
        defaults = {"model": llama, "lora": True, "learning_rate": 1e-3, "groups_per_step": 1}
        runs.append(server.client.start_run(**defaults | options))
        return runs[-1]

    yield start
    for run in runs:
        run.cancel()


@pytest.fixture
def service(server):
    """A Tinker session on the shared server. Its runs end with it."""
    with connect(server.url) as service:
        yield service


@pytest.fixture(scope="session")
def dspy_model(tmp_path_factory):
    """Answers with a label or a city, in DSPy's chat and XML formats at once, or with nonsense."""
    fields = [("label", "positive"), ("label", "negative"), ("label", "mixed"), ("city", "Rome")]
    replies = [f"[[ ## {k} ## ]]\n{v}\n\n[[ ## completed ## ]]\n<{k}>\n{v}\n</{k}>" for k, v in fields]
    return tiny.make_scripted_model(tmp_path_factory.mktemp("dspy"), [[*replies, "nonsense"]])
