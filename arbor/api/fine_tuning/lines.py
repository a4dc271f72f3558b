"""Reading a training file, which has one JSON object on each line or is one array of objects."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from arbor.api.fine_tuning.shapes import PlainText, in_openai_shape, methods_of
from arbor.api.messages import ChatMessage
from arbor.api.openai.chat import ChatTool
from arbor.api.openai.requests import TemplateOptions
from arbor.chat.conversation import Conversation
from arbor.errors import InvalidInput, describe_problems
from arbor.protocol.padding import remove_padding
from arbor.protocol.user_files import decode_text, json_values
from arbor.runs.episodes import MAX_TURNS_PER_ROLLOUT
from arbor.runs.finetune.creation import Line, Turns
from arbor.runs.finetune.record import Method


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
    def _check(self) -> Self:
        if "weight" in self.model_fields_set and self.role != "assistant" and self.weight:
            raise ValueError("only an assistant's message can have weight 1")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it has no content")
        if self.trained and not (self.content or self.tool_calls):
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
    for place, fields in _without_padding(name, decode_text(name, content)):
        try:
            method = method or next(iter(methods_of(fields)), "supervised")
            shaped = in_openai_shape(fields, method)
            example = shaped if isinstance(shaped, PlainText) else _FORMATS[method].model_validate(shaped)
        except ValidationError as error:
            raise InvalidInput(f"{place}: {describe_problems(error.errors())}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{place}: {error}") from None
        found = True
        yield Line(place, example.turns())
    if not found:
        raise InvalidInput(f"{name} has no examples")


def _without_padding(name: str, text: str) -> Iterable[tuple[str, dict[str, Any]]]:
    """The file's examples, without the nulls that an Arrow export writes for the keys that an example lacks.

    Telling those from intended nulls needs all examples in memory, so only a file with no null is lazy.
    """
    if "null" not in text:
        return _objects(name, text)
    objects = list(_objects(name, text))
    # Removing padding overflows on a line that nests too deeply. That line is refused later, by its number.
    with suppress(RecursionError):
        remove_padding([fields for _, fields in objects])
    return objects


def _objects(name: str, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each example with its place for error messages: its line, or its position in the file's array."""
    unit = "line"
    values: Iterable[tuple[int, Any]] = json_values(name, text)
    if re.match(r"\s*\[", text):
        values = list(values)
        if len(values) == 1:
            unit, values = "item", enumerate(values[0][1], start=1)
    for number, value in values:
        place = f"{name}, {unit} {number}"
        if not isinstance(value, dict):
            raise InvalidInput(
                f"{place}: it is not a JSON object. "
                "Each line must be one whole object, or the file one array of objects"
            )
        yield place, value
