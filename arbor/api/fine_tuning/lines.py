"""Checking the lines of a training file or a log, and finding the replies in them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from arbor.api.fine_tuning.pages import Json
from arbor.api.fine_tuning.shapes import PlainText, in_openai_shape, methods_of, require_not_disliked
from arbor.api.messages import ChatMessage
from arbor.api.openai.chat import ChatTool
from arbor.api.openai.requests import TemplateOptions
from arbor.chat.conversation import Conversation
from arbor.errors import InvalidInput, describe_problems
from arbor.protocol.user_files import json_objects
from arbor.runs.episodes import MAX_TURNS_PER_ROLLOUT
from arbor.runs.finetune.record import Method
from arbor.runs.written_turns import Line, Turns

# The context in which the lines of a log are validated.
LOG = "log"


class _TrainingMessage(ChatMessage):
    """A message in a training file. An unknown key with a value is refused, since it may be a typo."""

    model_config = ConfigDict(extra="forbid")

    weight: Literal[0, 1] = 1

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {key: value for key, value in values.items() if value not in (None, [])}

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        if "weight" in self.model_fields_set and self.role != "assistant" and self.weight:
            raise ValueError("only an assistant's message can have weight 1")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it has no content")
        # An empty reply is a mistake in a demonstration, but in a log it is what the model said.
        may_be_empty = info.context == LOG and "content" in self.model_fields_set
        if self.trained and not (self.content or self.tool_calls or may_be_empty):
            raise ValueError("an assistant's message needs content or tool_calls")
        return self

    @property
    def trained(self) -> bool:
        return self.role == "assistant" and self.weight == 1


class _ChatExample(BaseModel):
    """A conversation in a training file. Unknown keys are ignored, as data sets add columns such as ids."""

    messages: Annotated[list[_TrainingMessage], Field(min_length=1, max_length=2 * MAX_TURNS_PER_ROLLOUT)]
    tools: list[ChatTool] | None = None
    chat_template_kwargs: TemplateOptions | None = None

    def conversation(self) -> Conversation:
        tools = [tool.function.tool() for tool in self.tools or []]
        return Conversation(
            [message.plain() for message in self.messages], tools, self.chat_template_kwargs or {}
        )


class _Demonstration(_ChatExample):
    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.messages[0].trained:
            raise ValueError(
                "the first message is the assistant's, with no prompt before it; give it weight 0"
            )
        if not any(message.trained for message in self.messages):
            raise ValueError("there is no assistant's message to train on")
        return self

    def turns(self) -> Turns:
        whole = self.conversation()
        return [
            (replace(whole, messages=whole.messages[:index]), whole.messages[index])
            for index, message in enumerate(self.messages)
            if message.trained
        ]


class _Preference(BaseModel):
    input: _ChatExample
    preferred_output: Annotated[list[_TrainingMessage], Field(min_length=1, max_length=1)]
    non_preferred_output: Annotated[list[_TrainingMessage], Field(min_length=1, max_length=1)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(reply.trained for reply in self.preferred_output + self.non_preferred_output):
            raise ValueError("each output must be an assistant's message, of weight 1")
        return self

    def turns(self) -> Turns:
        conversation = self.input.conversation()
        return [(conversation, reply.plain()) for reply in self.preferred_output + self.non_preferred_output]


_FORMATS: dict[Method, type[_Demonstration | _Preference]] = {
    "supervised": _Demonstration,
    "dpo": _Preference,
}


def read_lines(name: str, content: bytes, method: Method | None = None) -> Iterator[Line]:
    """Yield a training file's checked examples. Without `method`, the first example decides the method."""
    found = False
    for place, fields in json_objects(name, content):
        with naming(place):
            method = method or next(iter(methods_of(fields)), "supervised")
            if method == "supervised":
                require_not_disliked(fields)
            turns = turns_in(in_openai_shape(fields, method), method)
        found = True
        yield Line(place, turns)
    if not found:
        raise InvalidInput(f"{name} has no examples")


def turns_in(shaped: Json | PlainText, method: Method, context: str | None = None) -> Turns:
    if isinstance(shaped, PlainText):
        return shaped.turns()
    return _FORMATS[method].model_validate(shaped, context=context).turns()


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise InvalidInput(f"{place}: {describe_problems(error.errors())}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{place}: {error}") from None
