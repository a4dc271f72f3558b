"""Start a worker. The flags are SGLang's."""

import argparse
import socket
import threading
from pathlib import Path

import psutil
import torch
import transformers
import uvicorn

from arbor.modeling.model import DTYPES, LanguageModel
from arbor.worker.engine import Engine
from arbor.worker.routes import create_app

CACHE_SHARE_OF_MEMORY = 0.125
MAX_DEFAULT_CAPACITY = 2**18


def default_capacity(model: LanguageModel) -> int:
    """How many tokens' keys and values fit in the cache's share of the device's memory."""
    if model.device.type == "cuda":
        memory = torch.cuda.get_device_properties(model.device).total_memory
    else:
        memory = psutil.virtual_memory().total
    config = model.config
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    bytes_per_token = 2 * config.num_hidden_layers * width * model.dtype.itemsize
    return min(int(memory * CACHE_SHARE_OF_MEMORY / bytes_per_token), MAX_DEFAULT_CAPACITY)


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--model-path", "--dtype", "--device", "--host", "--api-key"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--max-total-tokens", type=int)
    arguments = parser.parse_args()

    model = LanguageModel(Path(arguments.model_path), DTYPES[arguments.dtype], torch.device(arguments.device))
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model_path, trust_remote_code=False)
    engine = Engine(model, tokenizer, arguments.max_total_tokens or default_capacity(model))

    # Bound here, so that a port in use ends the process and not just the HTTP thread.
    listener = socket.create_server((arguments.host, arguments.port), backlog=2048)
    app = create_app(engine, arguments.api_key)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    while True:
        engine.turn()


if __name__ == "__main__":
    main()
