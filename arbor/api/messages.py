"""Chat messages as clients send them."""

import contextlib
import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field

from arbor.sampling.models.chat import Message, ToolCall
from arbor.sampling.models.replies import Reply

# The constraint makes pydantic refuse lone surrogates, which JSON allows and UTF-8 does not.
Text = Annotated[str, Field(min_length=0)]
Name = Annotated[str, Field(min_length=1, max_length=1024)]
# It travels in a header too, where anything else would not arrive as it was sent.
Episode = Annotated[Name, Field(pattern=r"^[!-~]+$")]


def _valid_unicode(value: dict[str, Any]) -> dict[str, Any]:
    json.dumps(value, ensure_ascii=False).encode()
    return value


JsonObject = Annotated[dict[str, Any], AfterValidator(_valid_unicode)]

MAX_METADATA_BYTES = 16384


def _small(metadata: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(metadata, ensure_ascii=False).encode()) > MAX_METADATA_BYTES:
        raise ValueError(f"must be at most {MAX_METADATA_BYTES} bytes of JSON")
    return metadata


Metadata = Annotated[JsonObject, AfterValidator(_small)]

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise ValueError(f"only text parts are supported, not {kind}")
    return "".join(part["text"] for part in content)


Content = Annotated[Text, BeforeValidator(_join_parts)]


# These models ignore what they do not know: clients echo whole replies, with `refusal` and the like.
class FunctionCall(BaseModel):
    name: Name
    arguments: Text | JsonObject = ""

    def plain(self) -> ToolCall:
        """Clients send arguments as a JSON string, and templates want the object."""
        if isinstance(self.arguments, str):
            with contextlib.suppress(ValueError):
                return ToolCall(self.name, _valid_unicode(json.loads(self.arguments or "{}")))
        return ToolCall(self.name, self.arguments)


class MessageToolCall(BaseModel):
    id: Text = ""
    function: FunctionCall


class AssistantReply(BaseModel):
    content: Content = ""
    reasoning_content: Content = Field(
        default="", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[MessageToolCall] | None = None

    def reply(self) -> Reply:
        return Reply(
            self.content, self.reasoning_content, [call.function.plain() for call in self.tool_calls or []]
        )


class ChatMessage(AssistantReply):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    name: Text | None = None
    tool_call_id: Text | None = None
    # How some providers mark the last message as the beginning of the reply.
    prefix: bool | None = None

    def plain(self) -> Message:
        calls = [
            {"id": call.id, "type": "function", "function": vars(call.function.plain())}
            for call in self.tool_calls or []
        ]
        extras = {
            "reasoning_content": self.reasoning_content,
            "tool_calls": calls,
            "name": self.name,
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | {
            key: value for key, value in extras.items() if value
        }


Messages = Annotated[list[ChatMessage], Field(min_length=1)]
