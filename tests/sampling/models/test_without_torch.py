"""Without torch, the server reads models and finds their reply parsers just as it would with it."""

import importlib.resources
import json
import subprocess
import sys
from types import SimpleNamespace

import msgspec
from trl.chat_template_utils import add_response_schema

from arbor.sampling.models.loading import _read_model
from arbor.sampling.models.model import Folder
from arbor.sampling.models.response_templates import _keeping_whitespace
from tests import tiny

AS_IN_THE_SERVER = """
import json, pathlib, sys, types
import msgspec
from arbor.sampling.models.loading import _read_model
from arbor.sampling.models.model import Folder
from arbor.sampling.models.response_templates import known_rules

folders, templates = json.load(sys.stdin)
models = [_read_model(folder, Folder.at(pathlib.Path(folder))) for folder in folders]
assert "trl" not in sys.modules, "a plain template needs no parser"
parsers = [known_rules(types.SimpleNamespace(chat_template=each)) for each in templates]
assert not {"torch", "datasets", "trl.data_utils"} & sys.modules.keys(), "neither loaded nor left as a mock"
facts = [(m.size, m.context_length, m.chat.end_of_turn) for m in models]
print(msgspec.json.encode([facts, parsers]).decode())
"""


def trls_parser(template):
    try:
        return _keeping_whitespace(
            add_response_schema(SimpleNamespace(chat_template=template)).response_template
        )
    except ValueError:
        return None


def test_every_kind_of_model_and_every_template_of_trl(tiny_model):
    folders = [tiny_model(kind) for kind in tiny.TREE_MODELS | tiny.ROW_MODELS]
    templates = [
        file.read_text() for file in (importlib.resources.files("trl") / "chat_templates").glob("*.jinja")
    ]
    asked = json.dumps([list(map(str, folders)), templates])
    result = subprocess.run(
        [sys.executable, "-c", AS_IN_THE_SERVER], input=asked, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")

    models = [_read_model(str(folder), Folder.at(folder)) for folder in folders]
    parsers = list(map(trls_parser, templates))
    assert sum(map(bool, parsers)) > 20
    expected = [[(m.size, m.context_length, m.chat.end_of_turn) for m in models], parsers]
    assert json.loads(result.stdout) == json.loads(msgspec.json.encode(expected))
