"""The Responses API's input items, and the chat messages that they and the turns they refer to add up to."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from arbor.algorithms.rollouts import Exchange
from arbor.api.messages import (
    ChatMessage,
    Content,
    FunctionCall,
    MessageToolCall,
    Name,
    Text,
    joined,
    without_media,
)
from arbor.api.openai.response_tools import CUSTOM_INPUT, ResponseTool
from arbor.api.openai.tools import function_name
from arbor.chat.conversation import Message
from arbor.chat.dialogue import conversation_of, reply_of
from arbor.errors import InvalidInput

RESPONSE_PREFIX = "resp_"
ItemKind = Literal["msg", "rs", "fc"]
_ITEM_ID = re.compile(r"(?P<kind>msg|rs|fc)_(?P<response>[0-9a-f]{32})_(?P<number>\d{1,6})")


def item_id(kind: ItemKind, response_id: str, number: int) -> str:
    """The id of a response's `number`th item of a kind. It says where the item is, so no index is needed."""
    return f"{kind}_{response_id.removeprefix(RESPONSE_PREFIX)}_{number}"


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def message(self) -> ChatMessage:
        return ChatMessage(role=self.role, content=self.content)


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = Field(default="", exclude=True)

    def message(self) -> ChatMessage:
        return ChatMessage(role="assistant", reasoning_content=self.content or self.summary)


class CallItem(FunctionCall):
    type: Literal["function_call", "custom_tool_call"]
    call_id: Text
    namespace: Text | None = None
    input: Text = ""

    def message(self) -> ChatMessage:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_INPUT: self.input}
        function = FunctionCall(name=function_name(self.namespace, self.name), arguments=arguments)
        return ChatMessage(role="assistant", tool_calls=[MessageToolCall(id=self.call_id, function=function)])


class CallOutputItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Text
    output: Annotated[Content, BeforeValidator(without_media)]

    def message(self) -> ChatMessage:
        return ChatMessage(role="tool", content=self.output, tool_call_id=self.call_id)


class AdditionalTools(BaseModel):
    type: Literal["additional_tools"]
    tools: list[ResponseTool]


class ItemReference(BaseModel):
    type: Literal["item_reference"]
    id: Name

    @property
    def _place(self) -> re.Match[str]:
        if not (place := _ITEM_ID.fullmatch(self.id)):
            raise InvalidInput(f"item_reference: {self.id!r} is not the id of one of this server's items")
        return place

    @property
    def response_id(self) -> str:
        return RESPONSE_PREFIX + self._place["response"]

    def message_in(self, reply: Message) -> ChatMessage:
        """The part of a stored reply that the id names. Its first item of a kind stands for all that text."""
        number = int(self._place["number"])
        if (kind := self._place["kind"]) == "fc":
            if not (calls := reply.get("tool_calls", [])[number : number + 1]):
                raise InvalidInput(f"item_reference: the response has no item {self.id!r}")
            return ChatMessage(role="assistant", tool_calls=calls)
        field = "content" if kind == "msg" else "reasoning_content"
        return ChatMessage.model_validate({"role": "assistant", field: "" if number else reply.get(field)})


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem | AdditionalTools | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def history_in(exchange: Exchange) -> list[ChatMessage]:
    """A stored turn's messages and reply, less its instructions, which each request gives anew."""
    if not (conversation := conversation_of(exchange)):
        raise InvalidInput("previous_response_id: a completion of plain text has no conversation to continue")
    messages = conversation.messages[1 if conversation.has_instructions else 0 :]
    return [ChatMessage.model_validate(message) for message in [*messages, reply_of(exchange)]]


def messages_of(items: Iterable[InputItem], stored: Mapping[str, Exchange]) -> list[ChatMessage]:
    """The items as chat messages. Consecutive items of the assistant's become one message."""
    replies = {response_id: reply_of(exchange) for response_id, exchange in stored.items()}
    messages: list[ChatMessage] = []
    for item in items:
        if isinstance(item, AdditionalTools):
            continue
        new = (
            item.message_in(replies[item.response_id]) if isinstance(item, ItemReference) else item.message()
        )
        if messages and (last := messages[-1]).role == new.role == "assistant":
            last.content = joined([last.content, new.content])
            last.reasoning_content = joined([last.reasoning_content, new.reasoning_content])
            last.tool_calls = (last.tool_calls or []) + (new.tool_calls or [])
        else:
            messages.append(new)
    return messages
