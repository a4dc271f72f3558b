"""On-policy distillation: a teacher scores the student's own tokens.

Each token's advantage then gains `teacher_weight` times the teacher's logprob less the student's, which
lowers the reverse KL divergence. `compute_loss` adds this term, as it has the student's logprobs anyway.
"""

from arbor.algorithms.rollouts import Rollout
from arbor.algorithms.updates import TrainablePolicy
from arbor.config.run import RunOptions
from arbor.protocol.messages import TrainingSequence


def is_taught(rollout: Rollout, options: RunOptions) -> bool:
    return bool(options.teacher_weight and (options.teacher or rollout.hint))


async def add_teacher_logprobs(
    policy: TrainablePolicy, sequences: list[tuple[Rollout, TrainingSequence]], options: RunOptions
) -> None:
    """Set `teacher_logprobs` for distillation. With no teacher model, the initial weights act as one."""
    taught = [(rollout, sequence) for rollout, sequence in sequences if is_taught(rollout, options)]
    if not taught:
        return
    batch = [TrainingSequence(rollout.hint.turns if rollout.hint else each.turns) for rollout, each in taught]
    scored = await policy.logprobs(batch, "teacher")
    for (_, sequence), logprobs in zip(taught, scored, strict=True):
        sequence.teacher_logprobs = logprobs
