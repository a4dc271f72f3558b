"""Chat messages as clients send them."""

import contextlib
import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from arbor.chat.conversation import Message, ParsedToolCall, make_message
from arbor.chat.parsing import Reply

# Any length constraint makes pydantic refuse lone surrogates, which JSON allows and UTF-8 does not.
Text = Annotated[str, Field(min_length=0)]
Name = Annotated[str, Field(min_length=1, max_length=1024)]
# An episode's name is printable ASCII without spaces, since it must also pass unchanged through a header.
EpisodeText = Annotated[Name, Field(pattern=r"^[!-~]+$")]


def _require_valid_unicode(value: dict[str, Any]) -> dict[str, Any]:
    json.dumps(value, ensure_ascii=False).encode()
    return value


JsonObject = Annotated[dict[str, Any], AfterValidator(_require_valid_unicode)]

MAX_METADATA_BYTES = 16384


def _require_small(metadata: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(metadata, ensure_ascii=False).encode()) > MAX_METADATA_BYTES:
        raise ValueError(f"must be at most {MAX_METADATA_BYTES} bytes of JSON")
    return metadata


Metadata = Annotated[JsonObject, AfterValidator(_require_small)]

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_MEDIA_PARTS = ("image", "image_url", "input_image", "document", "file", "input_file")
_UNSEEN = {"type": "text", "text": "[An image or a file, which this model cannot see]"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PLAIN_KEYS = frozenset(["role", "content", "tool_calls", "tool_call_id", "name"])


def joined(parts: Iterable[str]) -> str:
    """A message's parts as one text, with a line break wherever two would otherwise run together."""
    pieces: list[str] = []
    for part in filter(None, parts):
        if pieces and not (pieces[-1][-1].isspace() or part[0].isspace()):
            pieces.append("\n")
        pieces.append(part)
    return "".join(pieces)


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    return joined(map(_text_of, content))


def _text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    text = part.get("refusal" if kind == "refusal" else "text") if kind in _TEXT_PARTS else None
    if not isinstance(text, str):
        raise ValueError(f"only text parts are supported, not {kind}")
    return text


def without_media(parts: Any) -> Any:
    """A tool's result with words in place of images and files. A refusal would end the agent."""

    def is_media(part: Any) -> bool:
        kind, source = (part.get("type"), part.get("source")) if isinstance(part, dict) else (None, None)
        return kind in _MEDIA_PARTS and not (isinstance(source, dict) and source.get("type") == "text")

    return [_UNSEEN if is_media(part) else part for part in parts] if isinstance(parts, list) else parts


Content = Annotated[Text, BeforeValidator(_join_parts)]


# Messages and calls ignore unknown keys, because clients echo whole replies, with `annotations` and the like.
class FunctionCall(BaseModel):
    name: Name
    arguments: Text | JsonObject = ""

    def plain(self) -> ParsedToolCall:
        """The call with its arguments parsed, since clients send JSON text and templates want an object."""
        if isinstance(self.arguments, str):
            with contextlib.suppress(ValueError):
                parsed = json.loads(self.arguments or "{}")
                may_escape_a_surrogate = "\\u" in self.arguments
                return ParsedToolCall(
                    self.name, _require_valid_unicode(parsed) if may_escape_a_surrogate else parsed
                )
        return ParsedToolCall(self.name, self.arguments)


class MessageToolCall(BaseModel):
    id: Text = ""
    function: FunctionCall


def _is_in_plain_form(message: dict[str, Any]) -> bool:
    return (
        message.keys() <= _PLAIN_KEYS
        and message.get("role") != "function"
        and isinstance(message.get("content"), str)
    )


class AssistantReply(BaseModel):
    content: Content = ""
    reasoning_content: Content = ""
    tool_calls: list[MessageToolCall] | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_parts(cls, values: Any) -> Any:
        """Accept the other keys under which some clients send content, reasoning and tool calls."""
        if not isinstance(values, dict) or _is_in_plain_form(values):
            return values
        fields = dict(values)
        if reasoning := next(filter(None, [fields.pop(key, None) for key in _REASONING_KEYS]), None):
            fields["reasoning_content"] = reasoning
        if refusal := fields.pop("refusal", None):
            content = _join_parts(fields.get("content"))
            fields["content"] = f"{content}\n\n{refusal}" if content else str(refusal)
        if call := fields.pop("function_call", None):
            fields["tool_calls"] = fields.get("tool_calls") or [{"function": call}]
        if fields.get("role") == "function":
            fields["role"] = "tool"
        if fields.get("role") == "tool":
            fields["content"] = without_media(fields.get("content"))
        if fields.pop("audio", None):
            raise ValueError("audio is not supported")
        return fields

    def reply(self) -> Reply:
        return Reply(
            self.content, self.reasoning_content, [call.function.plain() for call in self.tool_calls or []]
        )


class ChatMessage(AssistantReply):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    name: Text | None = None
    tool_call_id: Text | None = None
    # `prefix` is how some providers' clients mark the last message as the beginning of the reply.
    prefix: bool | None = None

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("only an assistant's message can have tool calls or reasoning")
        return self

    def plain(self) -> Message:
        calls = [
            {"id": call.id, "type": "function", "function": vars(call.function.plain())}
            for call in self.tool_calls or []
        ]
        return make_message(
            self.role,
            self.content,
            reasoning_content=self.reasoning_content,
            tool_calls=calls,
            name=self.name,
            tool_call_id=self.tool_call_id,
        )


Messages = Annotated[list[ChatMessage], Field(min_length=1)]
