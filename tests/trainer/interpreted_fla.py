"""Trains and samples a hybrid on fla's own kernels, in Triton's interpreter: `FOLDER`."""

import sys
from pathlib import Path

import pytest
from transformers.integrations import hub_kernels
from triton.runtime.autotuner import Autotuner

from arbor.modeling import compiling
from arbor.protocol.messages import ForwardBackward
from arbor.trainer import flex
from arbor.worker import attention_kernel, forward_passes
from tests import fast, tiny
from tests.trainer.test_prefixes import replies
from tests.trainer.test_trainer import PPO, plain_gradient
from tests.training import NAME, gradient, make_rank, relative_error, weights
from tests.worker.test_scheduler import PREAMBLE, Stepper, assert_greedy

FLA = "fla's fused delta rule"


class LoopIndex(int):
    """Compiled, the index of a loop is a tensor."""

    def to(self, _):
        return int(self)


def let_fla_run_on_a_cpu():
    import fla.ops.gated_delta_rule  # noqa: F401

    Autotuner._bench = lambda *_, **__: [1.0] * 3
    Autotuner.check_disk_cache = lambda _, __, ___, tune: tune()
    vars(hub_kernels).get("_PACKAGE_SUPPORTED_DEVICES", {})["fla"] = ("cpu",)
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops") and ("chunk" in name or "fused_recurrent" in name):
            module.range = lambda *bounds: map(LoopIndex, range(*bounds))


def main(folder):
    let_fla_run_on_a_cpu()
    fast.turn_on(pytest.MonkeyPatch())
    compiling.compiled = flex.compiled = lambda function, **_: function
    tiny.make_model(folder, "qwen3_5_text", linear_num_key_heads=1, linear_num_value_heads=2)

    rank, batch = make_rank(folder, budget=150), replies(70, count=6)
    assert rank.perform(ForwardBackward(NAME, PPO), batch).warnings == []
    assert FLA in rank.policies[NAME].current().fast_paths.proven
    assert relative_error(gradient(rank), plain_gradient(folder, weights(rank), batch)) < 1e-4

    # A tape cannot record fla's kernels.
    forward_passes.GraphRecorder.record, attention_kernel.attend = (
        lambda _, compute: compute,
        fast.dense_attend,
    )
    forward_passes.STEP_SIZES = (4,)
    stepper, prompts = Stepper(folder, 256), [PREAMBLE * 2, [*PREAMBLE, 3], [5]]
    assert (stepper.scheduler.warnings, FLA in stepper.model.fast_paths.proven) == ([], True)
    answers = stepper.finish(*(stepper.submit(prompt, max_new_tokens=3) for prompt in prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(answer, tiny.load(folder), prompt)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
