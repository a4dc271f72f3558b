"""How a posted rollout finds its tokens: by sample ids, by an episode's name, or by its text."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from arbor.algorithms.rollouts import Rollout, Sample
from arbor.config.run import RunOptions
from arbor.errors import InvalidInput, NotFound
from arbor.sampling.models.chat import Conversation, Message, prompt_key, reply_key
from arbor.sampling.models.model import Model
from arbor.sampling.models.replies import Reply
from arbor.sampling.sampler import completion_room
from arbor.sampling.workers.generation import Decoding
from arbor.store.sample_table import SampleTable

MAX_TURNS_PER_ROLLOUT = 1024
MAX_TOKENS_PER_GROUP = 50_000_000

_WHY_MISSING = "it was not sampled from this run's model, or has expired"
# A failed turn can leave a prompt that was never sampled. So many of them, and no other, is a mistake.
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


@dataclass(frozen=True)
class ByIds:
    sample_ids: list[str]


@dataclass(frozen=True)
class ByEpisode:
    episode: str


@dataclass(frozen=True)
class ByText:
    messages: list[Message]
    reply: Reply


@dataclass(frozen=True)
class PostedRollout:
    source: ByIds | ByEpisode | ByText
    reward: float


class RolloutResolver:
    def __init__(
        self, run_id: str, options: RunOptions, samples: SampleTable, warn: Callable[[str], None]
    ) -> None:
        self._run_id, self._options, self._table = run_id, options, samples
        self._warn = warn
        self._rollouts_seen = self._sampled_prompts_seen = 0

    async def resolve(self, model: Model, posted_rollouts: list[PostedRollout]) -> list[Rollout]:
        rollouts, sampled, tokens = [], [], 0
        taken: Counter[bytes] = Counter()
        for posted in posted_rollouts:
            samples: list[Sample] = []
            for sample in await self._samples(model, posted, taken):
                samples.append(sample)
                tokens += len(sample.prompt) + len(sample.completion)
                if len(samples) > MAX_TURNS_PER_ROLLOUT or tokens > MAX_TOKENS_PER_GROUP:
                    raise InvalidInput(
                        f"an item may have {MAX_TURNS_PER_ROLLOUT} calls, "
                        f"and a group {MAX_TOKENS_PER_GROUP:,} tokens"
                    )
            if isinstance(posted.source, ByEpisode) and not samples:
                raise NotFound(f"run {self._run_id} has no episode {posted.source.episode!r}: {_WHY_MISSING}")
            rollouts.append(
                Rollout([self._within_limits(model, sample) for sample in samples], posted.reward)
            )
            sampled += self._samples_of_prompts(posted, samples)
        self._look_for_mistakes(len(posted_rollouts), sampled)
        return rollouts

    async def _samples(self, model: Model, posted: PostedRollout, taken: Counter[bytes]) -> Iterable[Sample]:
        match posted.source:
            case ByIds(sample_ids):
                return map(self._by_id, sample_ids)
            case ByEpisode(episode):
                return self._table.by_episode(self._run_id, episode, MAX_TURNS_PER_ROLLOUT + 1)
            case ByText() as text:
                found = self._by_text(model, text, taken)
                return [found or await asyncio.to_thread(self._tokenize, model, text)]

    def _by_id(self, sample_id: str) -> Sample:
        sample = self._table.by_id(self._run_id, sample_id if ":" in sample_id else f"{sample_id}:0")
        if not sample:
            raise NotFound(f"run {self._run_id} has no sample {sample_id!r}: {_WHY_MISSING}")
        return sample

    def _by_text(self, model: Model, text: ByText, taken: Counter[bytes]) -> Sample | None:
        """Equal texts can come from different tokens, so each repeat in a group takes the next newest."""
        key = prompt_key(Conversation(text.messages)) + reply_key(text.reply.content, text.reply.tool_calls)
        reasoning, decode = text.reply.reasoning.strip(), model.chat.tokenizer.decode
        equal = self._table.by_content(self._run_id, key)
        equal = (sample for sample in equal if not reasoning or reasoning in decode(sample.completion))
        key += reasoning.encode()
        taken[key] += 1
        found = list(islice(equal, taken[key]))
        return next((s for s in reversed(found) if s.policy_version == found[0].policy_version), None)

    def _tokenize(self, model: Model, text: ByText) -> Sample:
        if text.reply.tool_calls:
            raise InvalidInput(
                "a completion with tool calls equals no sample of this run; post its sample_ids"
            )
        chat = model.chat
        completion = chat.completion(text.messages, text.reply.content, text.reply.reasoning)
        temperature = Decoding(len(completion), self._options.temperature).scoring_temperature
        return Sample(chat.prompt(Conversation(text.messages)), completion, temperature, "stop")

    def _within_limits(self, model: Model, sample: Sample) -> Sample:
        """Posted text, and samples of the base model's name, have not met the run's limits yet."""
        room = completion_room(sample.prompt, model, self._options)
        if len(sample.completion) <= room:
            return sample
        logprobs = sample.logprobs and sample.logprobs[:room]
        return replace(sample, completion=sample.completion[:room], logprobs=logprobs, finish_reason="length")

    def _samples_of_prompts(self, posted: PostedRollout, samples: list[Sample]) -> list[Sample]:
        """The rollout's own samples or, if its text had to be tokenised, any sample of the same prompt."""
        if isinstance(posted.source, ByText) and samples[0].logprobs is None:
            return self._table.any_by_prompt(self._run_id, prompt_key(Conversation(posted.source.messages)))
        return samples

    def _look_for_mistakes(self, count: int, sampled: list[Sample]) -> None:
        self._rollouts_seen += count
        self._sampled_prompts_seen += len(sampled)
        if self._rollouts_seen >= _ROLLOUTS_BEFORE_WARNING and not self._sampled_prompts_seen:
            self._warn(_NOTHING_MATCHES)
        if len(sampled) > 1 and all(sample.greedy for sample in sampled):
            self._warn(_GREEDY)
