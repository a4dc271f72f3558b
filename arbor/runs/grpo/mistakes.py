"""Mistakes in what a client posts, which would otherwise train on the wrong data in silence."""

from dataclasses import dataclass

from arbor.algorithms.rollouts import SampledTurn

# Warn that no posted prompt was sampled here only after this many rollouts, since a few may be failures.
_ROLLOUTS_BEFORE_WARNING = 8

_NOTHING_MATCHES = (
    "no posted prompt is one that this run sampled from, so it trains on text that the model never saw or "
    "wrote. With DSPy, sample and train through one adapter: dspy.configure(adapter=dspy.XMLAdapter()), "
    "or ChatAdapter. Otherwise, sample from the run's current_model"
)
_GREEDY = (
    "a group was sampled at temperature 0, which gives equal completions and nothing to learn from. "
    "Set the temperature on the requests themselves, as in dspy.LM(..., temperature=1.0)"
)
CACHED_TEXT = (
    "text that an earlier group had was posted again, and is trained again; turn the client's cache off"
)
REUSED = (
    "batch: an item has only samples that an earlier group has trained on. Sample anew for each group, with "
    "the client's cache off, or give a retried post the same batch_id or Idempotency-Key"
)
REPEATED = "batch: it has the same rollout more than once, which would be compared with itself"
TURN_TWICE = "batch: an item names the same sample more than once"
BARE_ID = (
    "batch: it has the same sample more than once, because a response's id alone stands for its first "
    "choice. Post each choice as ID:INDEX"
)
EMPTY_EPISODE = "a posted episode had no calls, and was left out of its group"
HINT_TOO_LONG = (
    "a rollout is trained without its hint, with which a call is longer than the teacher reads; "
    "shorten the hint, or leave room for it with max_context_length"
)
UNNAMED_REWARD = (
    "reward_weights has no effect on a reward that is a plain number; post an object of named ones"
)


@dataclass
class PromptTally:
    """Counts a run's posted rollouts, and those of their prompts that it has sampled."""

    rollouts: int = 0
    sampled_prompts: int = 0

    def mistakes_after(self, rollouts: int, sampled: list[SampledTurn]) -> list[str]:
        self.rollouts += rollouts
        self.sampled_prompts += len(sampled)
        found = {
            _NOTHING_MATCHES: self.rollouts >= _ROLLOUTS_BEFORE_WARNING and not self.sampled_prompts,
            _GREEDY: len(sampled) > 1 and all(sample.greedy for sample in sampled),
        }
        return [mistake for mistake, present in found.items() if present]
