"""How a posted item finds its tokens."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from arbor.config.run import RunOptions
from arbor.errors import InvalidInput, NotFound
from arbor.sampling.chat import Conversation, Message, prompt_key, reply_key
from arbor.sampling.generation import Decoding
from arbor.sampling.models import Model
from arbor.sampling.replies import Reply
from arbor.sampling.sampler import completion_room
from arbor.store.database import Database
from arbor.store.records import Rollout, Sample

MAX_CALLS_PER_ITEM = 1024
MAX_TOKENS_PER_GROUP = 50_000_000

_WHY_MISSING = "it was not sampled from this run's model, or has expired"
# One failed call can have a prompt that was never sent, but not this many with none that was.
_ITEMS_BEFORE_WARNING = 8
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
class PostedItem:
    source: ByIds | ByEpisode | ByText
    reward: float


class TokenFinder:
    def __init__(
        self, run_id: str, options: RunOptions, database: Database, warn: Callable[[str], None]
    ) -> None:
        self._run_id, self._options, self._database = run_id, options, database
        self._warn = warn
        self._items = self._items_with_sampled_prompts = 0

    async def rollouts(self, model: Model, items: list[PostedItem]) -> list[Rollout]:
        rollouts, origins, tokens = [], [], 0
        taken: Counter[bytes] = Counter()
        for item in items:
            samples: list[Sample] = []
            for sample in await self._samples(model, item, taken):
                samples.append(sample)
                tokens += len(sample.prompt) + len(sample.completion)
                if len(samples) > MAX_CALLS_PER_ITEM or tokens > MAX_TOKENS_PER_GROUP:
                    raise InvalidInput(
                        f"an item may have {MAX_CALLS_PER_ITEM} calls, "
                        f"and a group {MAX_TOKENS_PER_GROUP:,} tokens"
                    )
            if isinstance(item.source, ByEpisode) and not samples:
                raise NotFound(f"run {self._run_id} has no episode {item.source.episode!r}: {_WHY_MISSING}")
            rollouts.append(Rollout([self._within_limits(model, sample) for sample in samples], item.reward))
            origins += self._origins(item, samples)
        self._look_for_mistakes(len(items), origins)
        return rollouts

    async def _samples(self, model: Model, item: PostedItem, taken: Counter[bytes]) -> Iterable[Sample]:
        match item.source:
            case ByIds(sample_ids):
                return map(self._by_id, sample_ids)
            case ByEpisode(episode):
                return self._database.episode(self._run_id, episode, MAX_CALLS_PER_ITEM + 1)
            case ByText() as text:
                found = self._by_text(model, text, taken)
                return [found or await asyncio.to_thread(self._tokenize, model, text)]

    def _by_id(self, sample_id: str) -> Sample:
        sample = self._database.sample(self._run_id, sample_id if ":" in sample_id else f"{sample_id}:0")
        if not sample:
            raise NotFound(f"run {self._run_id} has no sample {sample_id!r}: {_WHY_MISSING}")
        return sample

    def _by_text(self, model: Model, text: ByText, taken: Counter[bytes]) -> Sample | None:
        """Equal texts can come from different tokens or reasoning, so each takes another of the newest."""
        key = prompt_key(Conversation(text.messages)) + reply_key(text.reply.content, text.reply.tool_calls)
        reasoning, decode = text.reply.reasoning.strip(), model.chat.tokenizer.decode
        equal = self._database.samples_with(self._run_id, key)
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

    def _origins(self, item: PostedItem, samples: list[Sample]) -> list[Sample]:
        """The item's samples or, for text that was rebuilt from one, a sample of the same prompt."""
        if isinstance(item.source, ByText) and samples[0].logprobs is None:
            return self._database.any_sample_after(
                self._run_id, prompt_key(Conversation(item.source.messages))
            )
        return samples

    def _look_for_mistakes(self, items: int, origins: list[Sample]) -> None:
        self._items += items
        self._items_with_sampled_prompts += len(origins)
        if self._items >= _ITEMS_BEFORE_WARNING and not self._items_with_sampled_prompts:
            self._warn(_NOTHING_MATCHES)
        if len(origins) > 1 and all(sample.greedy for sample in origins):
            self._warn(_GREEDY)
