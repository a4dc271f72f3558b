"""The few settings that the client and the command line share with the server. They need no pydantic."""

from typing import Literal

DEFAULT_PORT = 7453
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}/v1/"
# Workers get their key in this variable, since any account can read a command line.
WORKER_KEY_VARIABLE = "ARBOR_WORKER_KEY"
DType = Literal["float32", "bfloat16", "float16"]
BYTES: dict[DType, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
GIB = 2**30
# The variables of Arbor's processes that load a model. Its files are local by then, and bitsandbytes and some
# of transformers' models would download kernels from the hub as they are imported.
WITHOUT_THE_HUB = {"HF_HUB_OFFLINE": "1"}
# The exit status of a worker that refuses its model, and gives the reason in its log's last line.
REFUSED_STATUS = 65
# Arbor's inference worker has room for one snapshot of recurrent layers' state per this many KV cache tokens.
CACHE_TOKENS_PER_STATE = 256

# The largest reward accepted: far beyond any real score, but low enough for sums of squares to stay finite.
MAX_REWARD = 1e15

# What a promotion may require of its evaluation.
Requirement = Literal["not_worse", "better"]

Quantization = Literal["nf4"]
# In nf4 this many weights share a scale in float32.
NF4_BLOCK = 64
# The quantisation methods that transformers can undo as it loads a model, so that gradients pass through.
DEQUANTISED_FOR_TRAINING = ("fp8", "mxfp4")
TRAINABLE_QUANT_METHODS = ("nf4", *DEQUANTISED_FOR_TRAINING)

# The run options that decide how a model is sampled, which an evaluation takes too.
SAMPLING_OPTIONS = frozenset(
    {"temperature", "top_p", "top_k", "repetition_penalty", "chat_template", "quantization"}
    | {"max_context_length", "max_prompt_length", "max_completion_length", "helpers"}
)
