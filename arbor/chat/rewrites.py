"""Other forms of a conversation, for the chat templates that would refuse it or drop a part of it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

from arbor.chat.conversation import Conversation, Message, Tool, make_message

Rewrite = Callable[[Conversation], Conversation]

# Mistral's templates demand that a tool call's id has this many characters.
_SHORT_ID_LENGTH = 9


def with_empty_fields(tool: Tool) -> Tool:
    """Give a tool an empty description and empty parameters if it lacks them, as some templates need."""
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": tool["function"] | empty | tool["function"]}


def _for_each_message(change: Callable[[Message], Message]) -> Rewrite:
    return lambda conversation: replace(conversation, messages=list(map(change, conversation.messages)))


def _with_calls_changed(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    calls = [call | change(call) for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message


@_for_each_message
def developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


@_for_each_message
def content_as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def reasoning_as(key: str) -> Rewrite:
    return _for_each_message(
        lambda each: each | {key: each["reasoning_content"]} if "reasoning_content" in each else each
    )


@_for_each_message
def arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return {"function": call["function"] | {"arguments": text}}

    return _with_calls_changed(message, as_text)


@_for_each_message
def short_ids(message: Message) -> Message:
    def short(call_id: str) -> str:
        fits = len(call_id) == _SHORT_ID_LENGTH and call_id.isalnum()
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    return _with_calls_changed(message, lambda call: {"id": short(call["id"])})


def fill_in_tools(conversation: Conversation) -> Conversation:
    return replace(conversation, tools=list(map(with_empty_fields, conversation.tools)))


def tools_in_system_message(conversation: Conversation) -> Conversation:
    if not conversation.tools:
        return conversation
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools)
    system, *others = conversation.messages
    if system["role"] != "system":
        system, others = make_message("system"), conversation.messages
    content = f"{system['content']}\n\nYou can call these tools:\n{listed}".lstrip("\n")
    return replace(conversation, messages=[system | {"content": content}, *others])


def content_apart(conversation: Conversation, before: int = -1) -> Conversation:
    """Split each message that has both content and tool calls in two, up to the index `before`."""
    messages = []
    for message in conversation.messages[:before]:
        if message["content"] and "tool_calls" in message:
            messages += [make_message("assistant", message["content"]), message | {"content": ""}]
        else:
            messages.append(message)
    return replace(conversation, messages=[*messages, *conversation.messages[before:]])


def content_apart_once_finished(conversation: Conversation) -> Conversation:
    """Split messages with both content and tool calls in two, but not in a tool loop that is still going."""
    messages = enumerate(conversation.messages)
    ends = [place for place, each in messages if each["role"] != "tool" and "tool_calls" not in each]
    return content_apart(conversation, before=max(ends, default=0))


def _with_content_as_reasoning(message: Message) -> Message:
    if not (message["content"] and "tool_calls" in message):
        return message
    thoughts = filter(None, [message.get("reasoning_content"), message["content"]])
    return message | {"content": "", "reasoning_content": "\n\n".join(thoughts)}


@_for_each_message
def content_into_reasoning(message: Message) -> Message:
    return _with_content_as_reasoning(message) if "reasoning_content" in message else message


def earlier_content_as_reasoning(conversation: Conversation) -> Conversation:
    """Turn text beside tool calls into reasoning. The last message is spared, to show the reply format."""
    *earlier, last = conversation.messages
    return replace(conversation, messages=[*map(_with_content_as_reasoning, earlier), last])


def system_only_first(conversation: Conversation) -> Conversation:
    """Add each later system message to the message before it, or else make it the user's.

    A message of its own would end a tool loop for the template, which then drops the loop's reasoning.
    """
    messages: list[Message] = []
    for message in conversation.messages:
        if message["role"] != "system" or not messages:
            messages.append(message)
        elif messages[-1]["role"] == "assistant":
            messages.append(message | {"role": "user"})
        else:
            messages[-1] = _joined(messages[-1], message)
    return replace(conversation, messages=messages)


def one_user_message_in_a_row(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    for message in conversation.messages:
        follows_the_user = messages and messages[-1]["role"] == message["role"] == "user"
        messages.append(_joined(messages.pop(), message) if follows_the_user else message)
    return replace(conversation, messages=messages)


def _joined(first: Message, second: Message) -> Message:
    return first | {"content": "\n\n".join(filter(None, [first["content"], second["content"]]))}


def with_results_paired(conversation: Conversation) -> Conversation:
    """Put tool results in the order of their calls, which is all that most templates show of their ids.

    Calls and results that have no ids, as in many data sets, get them by their order.
    """
    messages: list[Message] = []
    calls: list[dict[str, Any]] = []
    for are_results, run in groupby(conversation.messages, lambda message: message["role"] == "tool"):
        if are_results:
            messages += _in_order_of(calls, list(run))
            continue
        for message in run:
            if message["role"] == "assistant":
                numbered = enumerate(message.get("tool_calls", []))
                calls = [call | {"id": call.get("id") or f"{len(messages):06}{n:03}"} for n, call in numbered]
                message = message | {"tool_calls": calls} if calls else message
            messages.append(message)
    return replace(conversation, messages=messages)


def _in_order_of(calls: list[dict[str, Any]], results: list[Message]) -> list[Message]:
    answered = {result.get("tool_call_id") for result in results}
    unanswered = (call for call in calls if call["id"] not in answered)
    for place, result in enumerate(results):
        if not result.get("tool_call_id") and (call := next(unanswered, None)):
            results[place] = {"name": call["function"]["name"]} | result | {"tool_call_id": call["id"]}
    places = {call["id"]: place for place, call in enumerate(calls)}
    return sorted(results, key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
