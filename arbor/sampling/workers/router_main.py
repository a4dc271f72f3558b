"""Runs sglang-router, with its key from the environment: any account can read a command line."""

import os
import sys

from sglang_router.launch_router import launch_router, parse_router_args

from arbor.config.basics import WORKER_KEY_VARIABLE

if __name__ == "__main__":
    launch_router(parse_router_args([*sys.argv[1:], "--api-key", os.environ[WORKER_KEY_VARIABLE]]))
