"""Mistakes in what a client posts, which would otherwise train on the wrong data in silence."""

from dataclasses import dataclass

from arbor.algorithms.rollouts import Sample
from arbor.config.run import RunOptions

# A failed turn can leave a prompt that was never sampled. So warn only once this many all have one.
_ROLLOUTS_BEFORE_WARNING = 8

_LOWEST_ADAPTER_RATE = 1e-5

_NOTHING_MATCHES = (
    "no posted prompt is one that this run sampled from, so it trains on text that the model never saw or "
    "wrote. With DSPy, sample and train through one adapter: dspy.configure(adapter=dspy.XMLAdapter()), "
    "or ChatAdapter. Otherwise, sample from the run's current_model"
)
_GREEDY = (
    "a group was sampled at temperature 0, which gives equal completions and nothing to learn from. "
    "Set the temperature on the requests themselves, as in dspy.LM(..., temperature=1.0)"
)
REUSED = (
    "samples that an earlier group had were posted again, and are trained again. Sample anew for each "
    "group, with the client's cache off, or give a retried post the same batch_id or Idempotency-Key"
)
REPEATED = "a group has the same rollout more than once, so the same samples are compared with themselves"
TURN_TWICE = "an item names the same sample more than once, so that sample is trained more than once"
BARE_ID = (
    "a group has the same sample more than once, because a response's id alone stands for its first choice. "
    "Post each choice as ID:INDEX"
)
EMPTY_EPISODE = "a posted episode had no calls, and was left out of its group"
HINT_TOO_LONG = (
    "a rollout is trained without its hint, with which a call is longer than the teacher reads; "
    "shorten the hint, or leave room for it with max_context_length"
)
HINT_AFTER_CHECKPOINT = (
    "hints are read by the weights that the checkpoint's first run began from, which pulls this run back "
    "towards those; for the checkpoint to read them, give it as teacher too, or set resume=False"
)
UNNAMED_REWARD = (
    "reward_weights has no effect on a reward that is a plain number; post an object of named ones"
)
ONLY_BASE_NAME = (
    "an episode's calls all named the base model, which the run stands in for only until its first step. "
    "Sample from the run's current_model"
)


def mistakes_in(options: RunOptions) -> list[str]:
    if options.adapter and 0 < options.learning_rate < _LOWEST_ADAPTER_RATE:
        return [
            f"learning_rate {options.learning_rate:g} suits full weights, and is too low for an adapter "
            "to learn much; adapters want 1e-5 to 5e-4"
        ]
    return []


@dataclass
class PromptTally:
    """Counts a run's posted rollouts, and those of their prompts that it has sampled."""

    rollouts: int = 0
    sampled_prompts: int = 0

    def mistakes_after(self, rollouts: int, sampled: list[Sample]) -> list[str]:
        self.rollouts += rollouts
        self.sampled_prompts += len(sampled)
        found = {
            _NOTHING_MATCHES: self.rollouts >= _ROLLOUTS_BEFORE_WARNING and not self.sampled_prompts,
            _GREEDY: len(sampled) > 1 and all(sample.greedy for sample in sampled),
        }
        return [mistake for mistake, present in found.items() if present]
