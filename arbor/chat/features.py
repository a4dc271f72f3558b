"""What a conversation can hold that a chat template may leave out, or want in a form of its own.

Each feature has an example made of probe words, which a template that has the feature writes out.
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
# As long as Mistral's templates demand.
CALL_ID = "probeid00"
_ALL_PARTS = ("content", "reasoning_content", "tool_calls")


def probe_call(arguments: dict[str, Any], call_id: str = CALL_ID) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": NAME, "arguments": arguments}}


def _complete(tool: Tool) -> Tool:
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": tool["function"] | empty | tool["function"]}


_BARE_TOOL = {"type": "function", "function": {"name": NAME}}
TOOLS = [_complete(_BARE_TOOL)]
ASKED, ANSWERED = (
    make_message("user", QUESTION),
    make_message("tool", RESULT, tool_call_id=CALL_ID, name=NAME),
)


@dataclass(frozen=True)
class Feature:
    name: str
    example: Conversation
    words: tuple[str, ...]
    # For a template that does not write the example as it stands. The first that helps is used.
    rewrites: tuple[Rewrite, ...] = ()
    # Whether a message, at its place, has the feature. If so, a template that lacks it is refused.
    needed_by: Callable[[Message, int], object] = lambda message, place: False
    # A conversation without the feature, whose prompt the example's must end as, from the last result on.
    ends_like: Conversation | None = None


def _each(change: Callable[[Message], Message]) -> Rewrite:
    return lambda conversation: replace(conversation, messages=list(map(change, conversation.messages)))


def _each_call(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    calls = [call | change(call) for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message


@_each
def developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


@_each
def _content_as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _reasoning_as(key: str) -> Rewrite:
    return _each(
        lambda each: each | {key: each["reasoning_content"]} if "reasoning_content" in each else each
    )


@_each
def _arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return {"function": call["function"] | {"arguments": text}}

    return _each_call(message, as_text)


@_each
def _short_ids(message: Message) -> Message:
    def short(call_id: str) -> str:
        fits = len(call_id) == len(CALL_ID) and call_id.isalnum()
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[: len(CALL_ID)]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    return _each_call(message, lambda call: {"id": short(call["id"])})


def _complete_tools(conversation: Conversation) -> Conversation:
    return replace(conversation, tools=list(map(_complete, conversation.tools)))


def _tools_in_system_message(conversation: Conversation) -> Conversation:
    if not conversation.tools:
        return conversation
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools)
    first, *rest = messages = conversation.messages
    system, others = (first, rest) if first["role"] == "system" else (make_message("system"), messages)
    content = f"{system['content']}\n\nYou can call these tools:\n{listed}".lstrip("\n")
    return replace(conversation, messages=[system | {"content": content}, *others])


def _having(*keys: str) -> Callable[[Message, int], bool]:
    return lambda message, place: all(message.get(key) for key in keys)


def _content_apart(conversation: Conversation, before: int = -1) -> Conversation:
    """A message with content and calls becomes two, if it is before that index."""
    messages = []
    for message in conversation.messages[:before]:
        apart = message["content"] and "tool_calls" in message
        messages += (
            [make_message("assistant", message["content"]), message | {"content": ""}] if apart else [message]
        )
    return replace(conversation, messages=[*messages, *conversation.messages[before:]])


def _content_apart_once_finished(conversation: Conversation) -> Conversation:
    """In the rounds of calls that an answer, or the user's next message, has followed."""
    messages = enumerate(conversation.messages)
    ends = [place for place, each in messages if each["role"] != "tool" and "tool_calls" not in each]
    return _content_apart(conversation, before=max(ends, default=0))


def _with_content_as_reasoning(message: Message) -> Message:
    if not (message["content"] and "tool_calls" in message):
        return message
    thoughts = filter(None, [message.get("reasoning_content"), message["content"]])
    return message | {"content": "", "reasoning_content": "\n\n".join(thoughts)}


@_each
def _content_into_reasoning(message: Message) -> Message:
    return _with_content_as_reasoning(message) if "reasoning_content" in message else message


def _earlier_content_as_reasoning(conversation: Conversation) -> Conversation:
    """The last message stays as it is, since a reply's layout is read off that one."""
    *earlier, last = conversation.messages
    return replace(conversation, messages=[*map(_with_content_as_reasoning, earlier), last])


def with_results_paired(conversation: Conversation) -> Conversation:
    """Data sets often have no ids, by which templates find a result's call. Results then go by order."""
    messages, unanswered = [], list[dict[str, Any]]()
    for place, message in enumerate(conversation.messages):
        if message["role"] == "assistant":
            calls = enumerate(message.get("tool_calls", []))
            unanswered = [call | {"id": call.get("id") or f"{place:06}{number:03}"} for number, call in calls]
            message = message | ({"tool_calls": [*unanswered]} if unanswered else {})
        elif message["role"] == "tool" and unanswered and not message.get("tool_call_id"):
            call = unanswered.pop(0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        messages.append(message)
    return replace(conversation, messages=messages)


def _calling(*calls: dict[str, Any], content: str = "", reasoning: str = "") -> Conversation:
    reply = make_message("assistant", content, reasoning_content=reasoning, tool_calls=list(calls))
    results = [ANSWERED | {"tool_call_id": call["id"]} for call in calls]
    return Conversation([ASKED, reply, *results], TOOLS, {"enable_thinking": True})


def _followed_by(conversation: Conversation, *messages: Message) -> Conversation:
    return replace(conversation, messages=[*conversation.messages, *messages])


_FIRST, _SECOND = probe_call({"key": "probe_first"}), probe_call({"key": "probe_second"}, "probeid01")
_THINKING = (_reasoning_as("thinking"), _reasoning_as("reasoning"))

# Each is tried with the rewrites that those before it needed.
FEATURES = (
    Feature("text", Conversation([ASKED]), (QUESTION,), (_content_as_parts,)),
    Feature(
        "a system message",
        Conversation([make_message("system", _SYSTEM), ASKED]),
        (_SYSTEM,),
        needed_by=lambda message, place: message["role"] == "system" and message["content"],
    ),
    Feature(
        "a system message that is not the first message",
        Conversation([make_message("system", _SYSTEM), make_message("system", _LATER), ASKED]),
        (_SYSTEM, _LATER),
        needed_by=lambda message, place: message["role"] == "system" and message["content"] and place,
    ),
    Feature("tool calls", _calling(_FIRST), ("probe_first",), (_arguments_as_text,), _having("tool_calls")),
    Feature("long ids", _calling(_FIRST | {"id": "call_of_any_length"}), ("probe_first",), (_short_ids,)),
    Feature("tools", Conversation([ASKED], TOOLS), (NAME,), (_tools_in_system_message,)),
    Feature("bare tools", Conversation([ASKED], [_BARE_TOOL]), (NAME,), (_complete_tools,)),
    Feature(
        "tool results", _calling(_FIRST), (RESULT,), (), lambda message, place: message["role"] == "tool"
    ),
    Feature(
        "several tool calls in one message",
        _calling(_FIRST, _SECOND),
        ("probe_first", "probe_second"),
        needed_by=lambda message, place: len(message.get("tool_calls", [])) > 1,
    ),
    # Templates leave earlier turns' reasoning out on purpose, so it is never a reason to refuse.
    Feature(
        "reasoning",
        Conversation([ASKED, make_message("assistant", CONTENT, reasoning_content=REASONING)]),
        (REASONING,),
        _THINKING,
    ),
    Feature(
        "content beside tool calls",
        _calling(_FIRST, content=CONTENT),
        (CONTENT,),
        (_earlier_content_as_reasoning, _content_apart),
        _having("content", "tool_calls"),
        ends_like=_calling(_FIRST),
    ),
    Feature(
        "content beside a second round of tool calls",
        _followed_by(_calling(_FIRST), *_calling(_SECOND, content=CONTENT).messages[1:]),
        (CONTENT,),
        (_content_apart,),
        lambda message, place: _having("content", "tool_calls")(message, place) and place > 2,
    ),
    Feature(
        "content and reasoning beside tool calls",
        _calling(_FIRST, content=CONTENT, reasoning=REASONING),
        (CONTENT,),
        (_content_into_reasoning,),
        _having(*_ALL_PARTS),
    ),
    Feature(
        "content beside the tool calls of a finished turn",
        _followed_by(
            _calling(_FIRST, content=CONTENT),
            make_message("assistant", _LATER),
            make_message("user", FOLLOW_UP),
        ),
        (CONTENT,),
        (_content_apart_once_finished,),
        _having("content", "tool_calls"),
    ),
)
