"""The features of a conversation that a chat template may leave out, or want in a form of its own.

Each feature has an example conversation made of known words. A template supports the feature if its output
has those words.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from arbor.chat.conversation import Conversation, Message, Tool, make_message

Rewrite = Callable[[Conversation], Conversation]

QUESTION, REASONING, CONTENT, NAME = "probe_question", "probe_reasoning", "probe_content", "probe_name"
FOLLOW_UP, RESULT, _SYSTEM, _LATER = "probe_follow_up", "probe_result", "probe_system", "probe_later"
# The tool call id in the test conversations given to a template. Mistral's templates demand nine characters.
CALL_ID = "probeid00"


def probe_call(arguments: dict[str, Any], call_id: str = CALL_ID) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": NAME, "arguments": arguments}}


def _with_empty_fields(tool: Tool) -> Tool:
    """Give a tool an empty description and empty parameters if it lacks them, as some templates need."""
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": tool["function"] | empty | tool["function"]}


_BARE_TOOL = {"type": "function", "function": {"name": NAME}}
TOOLS = [_with_empty_fields(_BARE_TOOL)]
USER_QUESTION = make_message("user", QUESTION)
TOOL_RESULT = make_message("tool", RESULT, tool_call_id=CALL_ID, name=NAME)


@dataclass(frozen=True)
class Feature:
    name: str
    example: Conversation
    # Words of a test conversation that must appear in the template's output for a feature to be supported.
    words: tuple[str, ...]
    # Conversions to try on a conversation that the template fails to render. The first that works is used.
    rewrites: tuple[Rewrite, ...] = ()
    # Whether a message (at an index) uses this feature, and so is refused if the template lacks the feature.
    needed_by: Callable[[Message, int], object] = lambda message, place: False
    # A control conversation. After the last tool result, the test conversation must render the same as it.
    ends_like: Conversation | None = None


def _for_each_message(change: Callable[[Message], Message]) -> Rewrite:
    return lambda conversation: replace(conversation, messages=list(map(change, conversation.messages)))


def _with_calls_changed(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    calls = [call | change(call) for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message


@_for_each_message
def developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


@_for_each_message
def _content_as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _reasoning_as(key: str) -> Rewrite:
    return _for_each_message(
        lambda each: each | {key: each["reasoning_content"]} if "reasoning_content" in each else each
    )


@_for_each_message
def _arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return {"function": call["function"] | {"arguments": text}}

    return _with_calls_changed(message, as_text)


@_for_each_message
def _short_ids(message: Message) -> Message:
    def short(call_id: str) -> str:
        fits = len(call_id) == len(CALL_ID) and call_id.isalnum()
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[: len(CALL_ID)]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    return _with_calls_changed(message, lambda call: {"id": short(call["id"])})


def _fill_in_tools(conversation: Conversation) -> Conversation:
    return replace(conversation, tools=list(map(_with_empty_fields, conversation.tools)))


def _tools_in_system_message(conversation: Conversation) -> Conversation:
    if not conversation.tools:
        return conversation
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools)
    system, *others = conversation.messages
    if system["role"] != "system":
        system, others = make_message("system"), conversation.messages
    content = f"{system['content']}\n\nYou can call these tools:\n{listed}".lstrip("\n")
    return replace(conversation, messages=[system | {"content": content}, *others])


def _message_has(*keys: str) -> Callable[[Message, int], bool]:
    return lambda message, place: all(message.get(key) for key in keys)


def _content_apart(conversation: Conversation, before: int = -1) -> Conversation:
    """Split each message that has both content and tool calls in two, up to the index `before`."""
    messages = []
    for message in conversation.messages[:before]:
        if message["content"] and "tool_calls" in message:
            messages += [make_message("assistant", message["content"]), message | {"content": ""}]
        else:
            messages.append(message)
    return replace(conversation, messages=[*messages, *conversation.messages[before:]])


def _content_apart_once_finished(conversation: Conversation) -> Conversation:
    """Split messages with both content and tool calls in two, but not in a tool loop that is still going."""
    messages = enumerate(conversation.messages)
    ends = [place for place, each in messages if each["role"] != "tool" and "tool_calls" not in each]
    return _content_apart(conversation, before=max(ends, default=0))


def _with_content_as_reasoning(message: Message) -> Message:
    if not (message["content"] and "tool_calls" in message):
        return message
    thoughts = filter(None, [message.get("reasoning_content"), message["content"]])
    return message | {"content": "", "reasoning_content": "\n\n".join(thoughts)}


@_for_each_message
def _content_into_reasoning(message: Message) -> Message:
    return _with_content_as_reasoning(message) if "reasoning_content" in message else message


def _earlier_content_as_reasoning(conversation: Conversation) -> Conversation:
    """Turn text beside tool calls into reasoning. The last message is spared, to show the reply format."""
    *earlier, last = conversation.messages
    return replace(conversation, messages=[*map(_with_content_as_reasoning, earlier), last])


def with_results_paired(conversation: Conversation) -> Conversation:
    """Give ids to tool calls and results that have none, as in many data sets, and pair them by order."""
    messages = []
    unanswered: list[dict[str, Any]] = []
    for place, message in enumerate(conversation.messages):
        if message["role"] == "assistant":
            calls = enumerate(message.get("tool_calls", []))
            unanswered = [call | {"id": call.get("id") or f"{place:06}{number:03}"} for number, call in calls]
            if unanswered:
                message = message | {"tool_calls": [*unanswered]}
        elif message["role"] == "tool" and unanswered and not message.get("tool_call_id"):
            call = unanswered.pop(0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        messages.append(message)
    return replace(conversation, messages=messages)


def _round_of_calls(*calls: dict[str, Any], content: str = "", reasoning: str = "") -> Conversation:
    """An example conversation of a question, a reply that makes these calls, and a result for each call."""
    reply = make_message("assistant", content, reasoning_content=reasoning, tool_calls=list(calls))
    results = [TOOL_RESULT | {"tool_call_id": call["id"]} for call in calls]
    return Conversation([USER_QUESTION, reply, *results], TOOLS, {"enable_thinking": True})


def _followed_by(conversation: Conversation, *messages: Message) -> Conversation:
    return replace(conversation, messages=[*conversation.messages, *messages])


_FIRST, _SECOND = probe_call({"key": "probe_first"}), probe_call({"key": "probe_second"}, "probeid01")

# The template features to test, in order: each test uses the message conversions that earlier ones needed.
FEATURES = (
    Feature("text", Conversation([USER_QUESTION]), (QUESTION,), (_content_as_parts,)),
    Feature(
        "a system message",
        Conversation([make_message("system", _SYSTEM), USER_QUESTION]),
        (_SYSTEM,),
        needed_by=lambda message, place: message["role"] == "system" and message["content"],
    ),
    Feature(
        "a system message that is not the first message",
        Conversation([make_message("system", _SYSTEM), make_message("system", _LATER), USER_QUESTION]),
        (_SYSTEM, _LATER),
        needed_by=lambda message, place: message["role"] == "system" and message["content"] and place,
    ),
    Feature(
        "tool calls",
        _round_of_calls(_FIRST),
        ("probe_first",),
        (_arguments_as_text,),
        _message_has("tool_calls"),
    ),
    Feature(
        "long ids", _round_of_calls(_FIRST | {"id": "call_of_any_length"}), ("probe_first",), (_short_ids,)
    ),
    Feature("tools", Conversation([USER_QUESTION], TOOLS), (NAME,), (_tools_in_system_message,)),
    Feature("bare tools", Conversation([USER_QUESTION], [_BARE_TOOL]), (NAME,), (_fill_in_tools,)),
    Feature(
        "tool results",
        _round_of_calls(_FIRST),
        (RESULT,),
        (),
        lambda message, place: message["role"] == "tool",
    ),
    Feature(
        "several tool calls in one message",
        _round_of_calls(_FIRST, _SECOND),
        ("probe_first", "probe_second"),
        needed_by=lambda message, place: len(message.get("tool_calls", [])) > 1,
    ),
    # Templates drop earlier turns' reasoning on purpose, so a conversation is never refused for having it.
    Feature(
        "reasoning",
        Conversation([USER_QUESTION, make_message("assistant", CONTENT, reasoning_content=REASONING)]),
        (REASONING,),
        (_reasoning_as("thinking"), _reasoning_as("reasoning")),
    ),
    Feature(
        "content beside tool calls",
        _round_of_calls(_FIRST, content=CONTENT),
        (CONTENT,),
        (_earlier_content_as_reasoning, _content_apart),
        _message_has("content", "tool_calls"),
        ends_like=_round_of_calls(_FIRST),
    ),
    Feature(
        "content beside a second round of tool calls",
        _followed_by(_round_of_calls(_FIRST), *_round_of_calls(_SECOND, content=CONTENT).messages[1:]),
        (CONTENT,),
        (_content_apart,),
        lambda message, place: _message_has("content", "tool_calls")(message, place) and place > 2,
    ),
    Feature(
        "content and reasoning beside tool calls",
        _round_of_calls(_FIRST, content=CONTENT, reasoning=REASONING),
        (CONTENT,),
        (_content_into_reasoning,),
        _message_has("content", "reasoning_content", "tool_calls"),
    ),
    Feature(
        "content beside the tool calls of a finished turn",
        _followed_by(
            _round_of_calls(_FIRST, content=CONTENT),
            make_message("assistant", _LATER),
            make_message("user", FOLLOW_UP),
        ),
        (CONTENT,),
        (_content_apart_once_finished,),
        _message_has("content", "tool_calls"),
    ),
)
