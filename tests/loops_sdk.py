"""Driving the real Loops SDK, which runs in `loops_shell.py` under a newer Python."""

import json
import os
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / ".venv-clients" / "loops" / "bin" / "python"


class SdkError(Exception):
    pass


def environment(url, key):
    return os.environ | {"LOOPS_BASE_URL": url.removesuffix("/v1/"), "BASETEN_API_KEY": key}


@contextmanager
def shell(url, key, model):
    """Gives a function that runs code with the helpers of loops_shell.py, and with `service` and `model`."""
    command, pipe = [PYTHON, ROOT / "tests" / "loops_shell.py"], subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment(url, key)) as process,
        ThreadPoolExecutor(1) as reader,
    ):

        def run(code, **variables):
            print(json.dumps([textwrap.dedent(code), variables]), file=process.stdin, flush=True)
            # The SDK can repeat a refused call for an hour.
            if "error" in (answer := json.loads(reader.submit(process.stdout.readline).result(180))):
                raise SdkError(answer["error"])
            return answer["value"]

        try:
            run("service = loops.ServiceClient()", model=model)
            yield run
        finally:
            process.kill()
