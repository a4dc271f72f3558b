"""Without torch, the server reads models just as it would with it."""

import json
import subprocess
import sys

import msgspec

from arbor.sampling.models.loading import _read_model
from arbor.sampling.models.model import Folder
from tests import tiny

AS_IN_THE_SERVER = """
import pathlib, sys
import msgspec
from arbor.sampling.models.loading import _read_model
from arbor.sampling.models.model import Folder

models = [_read_model(folder, Folder.at(pathlib.Path(folder))) for folder in sys.argv[1:]]
facts = [(m.size, m.context_length, m.chat.layout) for m in models]
assert not {"torch", "datasets", "trl"} & sys.modules.keys()
print(msgspec.json.encode(facts).decode())
"""


def test_every_kind_of_model(tiny_model):
    folders = [tiny_model(kind) for kind in tiny.TREE_MODELS | tiny.ROW_MODELS]
    command = [sys.executable, "-c", AS_IN_THE_SERVER, *folders]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")

    models = [_read_model(str(folder), Folder.at(folder)) for folder in folders]
    expected = [(m.size, m.context_length, m.chat.layout) for m in models]
    assert json.loads(result.stdout) == json.loads(msgspec.json.encode(expected))
