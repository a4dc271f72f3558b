"""How a posted rollout finds its tokens: by sample ids, by an episode's name, or by its text."""

from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from arbor.algorithms.rollouts import Rollout, SampledTurn
from arbor.chat.conversation import Conversation, Message, make_message, prompt_key, reply_key
from arbor.chat.dialogue import exchanges_of
from arbor.chat.parsing import Reply
from arbor.chat.writing import reply_tokens
from arbor.errors import InvalidInput, NotFound
from arbor.protocol.feedback import Feedback
from arbor.protocol.messages import Turn
from arbor.protocol.tokens import DistinctLinks
from arbor.runs.episodes import MAX_TURNS_PER_ROLLOUT
from arbor.runs.grpo import mistakes
from arbor.runs.grpo.feedback import FeedbackReader, whole_id
from arbor.runs.written_turns import Line
from arbor.sampling.choices import completion_room
from arbor.sampling.workers.generation import Decoding
from arbor.store.sample_table import SampleTable, StoredSample

# The limit both on a group's distinct tokens, and on its tokens that carry loss.
MAX_TOKENS_PER_GROUP = 50_000_000

_WHY_MISSING = "it was not sampled from this run's model, or has expired"


@dataclass(frozen=True)
class ByIds:
    sample_ids: list[str]


@dataclass(frozen=True)
class ByEpisode:
    episode: str
    # Whether an episode without samples is left out of its group, rather than refused.
    may_be_empty: bool = False


@dataclass(frozen=True)
class ByText:
    messages: list[Message]
    reply: Reply


@dataclass(frozen=True)
class ByTurns:
    """Turns that were sampled under an alias."""

    turns: list[SampledTurn]


Source = ByIds | ByEpisode | ByText | ByTurns | Line


@dataclass(frozen=True)
class PostedRollout:
    source: Source
    feedback: Feedback


class GroupResolver:
    """Finds the samples of one posted group. Its methods block."""

    def __init__(
        self,
        run_id: str,
        reader: FeedbackReader,
        table: SampleTable,
        posted: list[PostedRollout],
        is_for_training: bool,
    ) -> None:
        self._run_id, self._model, self._options, self._table = run_id, reader.model, reader.options, table
        self._reader, self._posted, self._is_for_training = reader, posted, is_for_training
        self.warnings: set[str] = set()
        # The stored samples that match the group. For a rollout posted as new text, any with its prompt.
        self.sampled: list[SampledTurn] = []
        self._distinct, self._trained_tokens = DistinctLinks(), 0
        # For each rollout so far, its samples' row numbers, to notice a rollout that is posted twice.
        self._numbers: set[tuple[int, ...]] = set()
        self._newest_sample = 0
        self._by_ids: dict[str, StoredSample] = {}
        self._equal_texts = Counter[bytes]()

    def resolve(self) -> list[Rollout]:
        self._newest_sample = self._table.newest()
        numbered = list(enumerate(self._posted))
        posted = [(place, each) for place, each in numbered if not self._is_empty(each.source)] or numbered
        if len(posted) < len(self._posted):
            self.warnings.add(mistakes.EMPTY_EPISODE)
        return [self._rollout(place, each) for place, each in posted]

    def end_episodes(self) -> None:
        names = [each.source.episode for each in self._posted if isinstance(each.source, ByEpisode)]
        self._table.end_episodes(names, self._newest_sample)

    def mark_posted(self) -> None:
        self._table.mark_posted(set().union(*self._numbers))

    def _is_empty(self, source: Source) -> bool:
        optional = isinstance(source, ByEpisode) and source.may_be_empty and source.episode
        return bool(optional and not self._table.by_episode(optional, limit=1))

    def _rollout(self, place: int, posted: PostedRollout) -> Rollout:
        samples, sample_ids = self._samples(posted.source)
        if self._options.reward_weights and isinstance(posted.feedback.reward, float):
            self.warnings.add(mistakes.UNNAMED_REWARD)
        try:
            rollout = self._reader.rollout(samples, sample_ids, posted.feedback)
        except InvalidInput as error:
            raise type(error)(f"batch.{place}.{error}") from None
        if posted.feedback.hint and not rollout.hint:
            self.warnings.add(mistakes.HINT_TOO_LONG)
        return rollout

    def _samples(self, source: Source) -> tuple[list[SampledTurn], list[str]]:
        """The samples of a posted rollout, and their ids. Text that was not sampled here has no ids."""
        match source:
            case ByIds(sample_ids):
                _require_few_turns(len(sample_ids))
                stored = list(map(self._by_id, sample_ids))
            case ByEpisode(episode):
                stored = self._by_episode(episode)
            case ByTurns(turns):
                return self._within_limits(turns), []
            case Line():
                return self._within_limits(self._logged(source)), []
            case ByText():
                prompt = prompt_key(Conversation(source.messages))
                if not (stored := self._by_text(prompt, source.reply)):
                    self.sampled += [each.sample for each in self._table.any_by_prompt(prompt)]
                    return self._within_limits([self._tokenize(source)]), []
        self._refuse_reuse(source, stored)
        self.sampled += (samples := [each.sample for each in stored])
        return self._within_limits(samples), [each.id for each in stored]

    def _by_id(self, sample_id: str) -> StoredSample:
        if sample_id not in self._by_ids:
            if not (stored := self._table.by_id(whole_id(sample_id))):
                raise NotFound(f"run {self._run_id} has no sample {sample_id!r}: {_WHY_MISSING}")
            self._by_ids[sample_id] = stored
        return self._by_ids[sample_id]

    def _by_episode(self, name: str) -> list[StoredSample]:
        if not (stored := self._table.by_episode(name, MAX_TURNS_PER_ROLLOUT + 1)):
            raise NotFound(f"run {self._run_id} has no episode {name!r}: {_WHY_MISSING}")
        _require_few_turns(len(stored))
        return stored

    def _by_text(self, prompt: bytes, reply: Reply) -> list[StoredSample]:
        """Find the stored sample with this text. Each repeat of a text gets another, as tokens may differ."""
        key = prompt + reply_key(reply.content, reply.tool_calls)
        reasoning, decode = reply.reasoning.strip(), self._model.chat.vocabulary.text
        equal = self._table.by_content(key)
        equal = [each for each in equal if not reasoning or reasoning in decode(each.sample.turn.completion)]
        equal = [each for each in equal if each.sample.policy_version == equal[0].sample.policy_version]
        candidates = [each for each in equal if not each.posted] or equal
        text_key = key + reasoning.encode()
        self._equal_texts[text_key] += 1
        # The nth repeat of a text gets its nth sample, or else the last, as DSPy pads groups with copies.
        return candidates[: self._equal_texts[text_key]][-1:]

    def _tokenize(self, text: ByText) -> SampledTurn:
        if text.reply.tool_calls:
            raise InvalidInput(
                "a completion with tool calls equals no sample of this run; post its sample_ids"
            )
        chat, conversation = self._model.chat, Conversation(text.messages)
        reply = make_message("assistant", text.reply.content, reasoning_content=text.reply.reasoning)
        completion = reply_tokens(chat, conversation, reply)
        temperature = Decoding(len(completion), self._options.temperature).scoring_temperature
        (exchange,) = exchanges_of(conversation, [reply])
        prompt = chat.prompt(conversation)
        room = completion_room(len(prompt), self._model, self._options)
        turn = Turn.of(prompt, completion[:room], temperature)
        return SampledTurn(turn, "stop" if len(completion) <= room else "length", exchange=exchange)

    def _logged(self, line: Line) -> list[SampledTurn]:
        samples = []
        for turn, (asked, reply) in zip(line.tokenised(self._model, self._options), line.turns, strict=True):
            message = make_message("assistant", reply) if isinstance(reply, str) else reply
            samples.append(SampledTurn(turn, "stop", exchange=exchanges_of(asked, [message])[0]))
        if line.is_cut_off:
            samples[-1] = replace(samples[-1], finish_reason="length")
        return samples

    def _refuse_reuse(self, source: Source, stored: list[StoredSample]) -> None:
        """Refuses a rollout that is posted twice or trained already. Rollouts may share earlier turns."""
        numbers, reused = tuple(each.number for each in stored), all(each.posted for each in stored)
        is_repeated = numbers in self._numbers
        self._numbers.add(numbers)
        if isinstance(source, ByText):
            if reused:
                self.warnings.add(mistakes.CACHED_TEXT)
        elif is_repeated:
            is_bare = isinstance(source, ByIds) and any(":" not in each for each in source.sample_ids)
            raise InvalidInput(mistakes.BARE_ID if is_bare else mistakes.REPEATED)
        elif len(set(numbers)) < len(numbers):
            raise InvalidInput(mistakes.TURN_TWICE)
        elif reused and self._is_for_training:
            raise InvalidInput(mistakes.REUSED)

    def _within_limits(self, samples: list[SampledTurn]) -> list[SampledTurn]:
        for sample in samples:
            self._distinct.add(sample.turn.tokens)
            self._trained_tokens += sample.turn.completion_length
        if max(self._distinct.tokens, self._trained_tokens) > MAX_TOKENS_PER_GROUP:
            raise InvalidInput(f"a group may have {MAX_TOKENS_PER_GROUP:,} tokens")
        return samples


def _require_few_turns(turns: int) -> None:
    if turns > MAX_TURNS_PER_ROLLOUT:
        raise InvalidInput(f"an item may have {MAX_TURNS_PER_ROLLOUT} calls")
