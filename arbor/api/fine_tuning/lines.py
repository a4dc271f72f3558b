"""Training files: one JSON object a line, in OpenAI's two formats."""

import io
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from arbor.api.messages import ChatMessage
from arbor.api.openai.chat import ChatTool
from arbor.config.section import Section
from arbor.errors import InvalidInput, describe_problems
from arbor.runs.finetune.creation import Line
from arbor.runs.finetune.record import Method
from arbor.runs.grpo.posted_rollouts import MAX_TURNS_PER_ROLLOUT
from arbor.sampling.models.chat import Conversation, Message

Turns = list[tuple[Conversation, Message]]


class _Message(ChatMessage):
    """A misspelt key would change what is trained, so unknown keys are refused unless they are empty."""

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


class _Chat(BaseModel):
    """Data sets have columns of their own, such as ids, which are left alone."""

    messages: Annotated[list[_Message], Field(min_length=1, max_length=2 * MAX_TURNS_PER_ROLLOUT)]
    tools: list[ChatTool] | None = None

    def conversation(self) -> Conversation:
        tools = [tool.function.tool() for tool in self.tools or []]
        return Conversation([message.plain() for message in self.messages], tools)


class _Demonstration(_Chat):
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
            (Conversation(whole.messages[:index], whole.tools), whole.messages[index])
            for index, message in enumerate(self.messages)
            if message.trained
        ]


class _Preference(Section):
    model_config = ConfigDict(extra="ignore")

    input: _Chat
    preferred_output: Annotated[list[_Message], Field(min_length=1, max_length=1)]
    non_preferred_output: Annotated[list[_Message], Field(min_length=1, max_length=1)]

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
_SHAPES = {
    "supervised": '{"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}',
    "dpo": '{"input": {"messages": [...]}, "preferred_output": [...], "non_preferred_output": [...]}',
}
_DPO_KEYS = {"preferred_output", "non_preferred_output"}


def read_lines(name: str, content: bytes, method: Method | None = None) -> Iterator[Line]:
    """Without a method, the first line says which format the file has."""
    found = False
    for number, text in enumerate(io.StringIO(_decode(name, content), newline=None), start=1):
        # Files that were joined have a byte order mark within them.
        if not (text := text.removeprefix("\ufeff")).strip():
            continue
        place, found = f"{name}, line {number}", True
        fields = _parse(place, text)
        shown: Method = "dpo" if fields.keys() & _DPO_KEYS else "supervised"
        method = method or shown
        if shown != method and (shown == "dpo" or "messages" in fields):
            raise InvalidInput(f"{place}: it is an example for the method {shown}, not for {method}")
        if shown == "supervised" and "messages" not in fields:
            raise InvalidInput(
                f"{place}: it must have the shape {_SHAPES['dpo' if 'chosen' in fields else method]}"
            )
        try:
            yield Line(place, _FORMATS[method].model_validate(fields).turns())
        except ValidationError as error:
            raise InvalidInput(f"{place}: {describe_problems(error.errors())}") from None
    if not found:
        raise InvalidInput(f"{name} has no examples")


def _decode(name: str, content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        number = len((error.object[: error.start] + b".").splitlines())
        raise InvalidInput(
            f"{name}, line {number}: it is not {error.encoding} text; save it as UTF-8"
        ) from None


def _parse(place: str, text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    except (ValueError, RecursionError) as error:
        cause = f"it cannot be read ({error})"
    else:
        if isinstance(fields, dict):
            return fields
        cause = "it is not a JSON object"
    raise InvalidInput(f"{place}: {cause}. Each line must be one whole object")
