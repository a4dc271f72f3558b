"""Runs Arbor's command on the hardware that it is told of, so that a server plans for a capped card.

python -m scripts.check_gpu.serve HARDWARE_AS_JSON python -m arbor.cli serve ...
"""

import sys
from unittest.mock import patch

import msgspec

from arbor.cli import app
from arbor.processes.devices import Hardware

if __name__ == "__main__":
    hardware = msgspec.json.decode(sys.argv[1], type=Hardware)
    with patch("arbor.processes.forking.ForkServer.detect_hardware", return_value=hardware):
        app(sys.argv[sys.argv.index("arbor.cli") + 1 :], prog_name="arbor")
