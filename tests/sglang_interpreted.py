"""SGLang's server on a CPU, with its Triton kernels for experts run by Triton's interpreter.

It runs in SGLang's environment. The two CUDA kernels that sort tokens by expert give way to SGLang's own
fallbacks, and everything that multiplies is what a GPU would compile.
"""

import os
import runpy
from types import SimpleNamespace
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from sglang.kernels.ops.lora.moe import fused_moe_lora_kernel as kernels
from sglang.kernels.ops.lora.moe.virtual_experts import _align_block_size_torch
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.lora import lora_moe_runners
from sglang.srt.models import deepseek_v2, glm4_moe
from sglang.srt.models.deepseek_common import attention_backend_handler as latent

fused_moe.moe_align_block_size = _align_block_size_torch
lora_moe_runners._SPARSITY_FACTOR = 0
# The kernels look up their block sizes by this name, and have defaults for an unknown one.
fused_moe_triton_config.get_device_name = lambda: "CPU"
# As torch's operators, these take only a GPU's tensors.
for name in ("fused_moe_lora", "fused_moe_lora_shrink", "fused_moe_lora_expand"):
    setattr(kernels, name, getattr(kernels, f"_{name}"))
# The experts would round float32 to float16, which could hide a small fault.
fused_moe.tl = SimpleNamespace(float16=tl.float32)
# Without CUDA these blocks scale the routed experts themselves, though Triton's kernels already have.
for module, block in [(deepseek_v2, deepseek_v2.DeepseekV2MoE), (glm4_moe, glm4_moe.Glm4MoeSparseMoeBlock)]:
    block.forward_normal = mock.patch.object(module, "_is_cuda", True)(block.forward_normal)
# On a CPU, latent attention has a rotary layer only for YaRN, and would take its cache for keys and values.
factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
latent.AttentionBackendRegistry.register("torch_native", lambda *_: latent.AttnForwardMethod.MLA)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
