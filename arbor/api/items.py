"""The schema of one rollout in a posted group: which samples it consists of, and its rewards and metadata."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from arbor.api.fine_tuning.logs import logged_line
from arbor.api.messages import AssistantReply, EpisodeText, Messages, Metadata, Name
from arbor.config.run import MAX_NAMED_REWARDS, Reward, RewardName
from arbor.config.section import Section
from arbor.protocol.feedback import Feedback
from arbor.runs.episodes import MAX_TURNS_PER_ROLLOUT
from arbor.runs.grpo.posted_rollouts import ByEpisode, ByIds, ByText, PostedRollout, Source

MAX_HINT_CHARACTERS = 2**18


def _by_form(forms: dict[type, Any]) -> BeforeValidator:
    """Validate a value by the schema for its type in `forms`. A union's error would list every schema."""
    readers = {kind: TypeAdapter(form) for kind, form in forms.items()}
    return BeforeValidator(
        lambda value: readers.get(type(value), readers[next(iter(forms))]).validate_python(value)
    )


_ForEachCall = Annotated[list[Reward], Field(max_length=MAX_TURNS_PER_ROLLOUT)]
_ByCall = Annotated[dict[Name, Reward], Field(max_length=MAX_TURNS_PER_ROLLOUT)]
_Named = Annotated[dict[RewardName, Reward | None], Field(max_length=MAX_NAMED_REWARDS)]


class RolloutSource(Section):
    sample_ids: Annotated[list[Name], Field(min_length=1)] | None = None
    episode: EpisodeText | None = None
    may_be_empty: bool = False
    messages: Messages | None = None
    completion: AssistantReply | None = None
    # A whole conversation, as a line of a log has it, and that line's place for error messages.
    log: dict[str, Any] | None = None
    place: Name = "log"

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.log is None:
            self.source()
        return self

    def source(self) -> Source:
        if self.log is not None:
            return logged_line(self.place, self.log)
        if self.sample_ids and self.episode:
            raise ValueError("an item has sample_ids or an episode, not both")
        if self.sample_ids:
            return ByIds(self.sample_ids)
        if self.episode:
            return ByEpisode(self.episode, self.may_be_empty)
        if self.messages and self.completion:
            return ByText([message.plain() for message in self.messages], self.completion.reply())
        raise ValueError("an item needs sample_ids, an episode, a log, or messages with a completion")


class Item(RolloutSource):
    reward: Annotated[float | dict[str, float | None], _by_form({float: Reward, dict: _Named})] | None = None
    call_rewards: (
        Annotated[list[float] | dict[str, float], _by_form({list: _ForEachCall, dict: _ByCall})] | None
    ) = None
    advantage: Annotated[float | list[float], _by_form({float: Reward, list: _ForEachCall})] | None = None
    hint: Annotated[str, Field(max_length=MAX_HINT_CHARACTERS)] | None = None
    metadata: Metadata | None = None

    def posted(self) -> PostedRollout:
        hint = self.hint.strip() if self.hint else None
        feedback = Feedback(
            self.reward,
            call_rewards=self.call_rewards,
            advantage=self.advantage,
            hint=hint,
            metadata=self.metadata,
        )
        return PostedRollout(self.source(), feedback)
