"""Starts the built-in inference worker, whose flags follow those of SGLang's server."""

import argparse
import os
import socket
import sys
import threading
from pathlib import Path

import torch
import transformers
import uvicorn

from arbor.config.basics import REFUSED_STATUS, WORKER_KEY_VARIABLE
from arbor.errors import InvalidInput
from arbor.modeling.model import DTYPES, LanguageModel
from arbor.processes.garbage import end_imports
from arbor.worker.routes import create_app
from arbor.worker.scheduler import Scheduler
from arbor.worker.tree_runner import TOKENS_PER_PASS


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--model-path", "--dtype", "--device", "--host"):
        parser.add_argument(flag, required=True)
    for flag in ("--port", "--max-total-tokens"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--chunked-prefill-size", type=int, default=TOKENS_PER_PASS)
    parser.add_argument("--quantization", choices=["nf4"])
    for flag in ("--enable-fp32-lm-head", "--lend-weights"):
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args()

    end_imports()
    folder, dtype, device = (
        Path(arguments.model_path),
        DTYPES[arguments.dtype],
        torch.device(arguments.device),
    )
    # The tokenizer comes first: it needs one core, as does a trainer that starts at the same time.
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model_path, trust_remote_code=False)
    try:
        model = LanguageModel(folder, dtype, device, arguments.quantization, lends=arguments.lend_weights)
    except InvalidInput as error:
        print(error, file=sys.stderr)
        sys.exit(REFUSED_STATUS)
    model.fp32_head = arguments.enable_fp32_lm_head
    scheduler = Scheduler(model, tokenizer, arguments.max_total_tokens, arguments.chunked_prefill_size)

    # The port is bound in the main thread, so that a port in use ends the whole process.
    listener = socket.create_server((arguments.host, arguments.port), backlog=2048)
    app = create_app(scheduler, os.environ[WORKER_KEY_VARIABLE])
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    while True:
        scheduler.iterate()


if __name__ == "__main__":
    main()
