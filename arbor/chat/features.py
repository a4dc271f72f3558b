"""The features of a conversation that a chat template may leave out, or want in a form of its own.

Each feature has an example conversation made of known words. A template supports the feature if its output
has those words.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from arbor.chat import rewrites
from arbor.chat.conversation import Conversation, Message, make_message
from arbor.chat.rewrites import Rewrite

QUESTION, REASONING, CONTENT, NAME = "probe_question", "probe_reasoning", "probe_content", "probe_name"
FOLLOW_UP, RESULT, _SYSTEM, _LATER = "probe_follow_up", "probe_result", "probe_system", "probe_later"
# The tool call id in the test conversations given to a template. Mistral's templates demand nine characters.
CALL_ID = "probeid00"


def probe_call(arguments: dict[str, Any], call_id: str = CALL_ID) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": NAME, "arguments": arguments}}


_BARE_TOOL = {"type": "function", "function": {"name": NAME}}
TOOLS = [rewrites.with_empty_fields(_BARE_TOOL)]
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


def _message_has(*keys: str) -> Callable[[Message, int], bool]:
    return lambda message, place: all(message.get(key) for key in keys)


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
    Feature("text", Conversation([USER_QUESTION]), (QUESTION,), (rewrites.content_as_parts,)),
    Feature(
        "a system message",
        Conversation([make_message("system", _SYSTEM), USER_QUESTION]),
        (_SYSTEM,),
        needed_by=lambda message, place: message["role"] == "system" and message["content"],
    ),
    Feature(
        "two messages of the user's in a row",
        Conversation([USER_QUESTION, make_message("user", _LATER)]),
        (QUESTION, _LATER),
        (rewrites.one_user_message_in_a_row,),
    ),
    Feature(
        "a system message that is not the first message",
        Conversation(
            [
                *(make_message("system", _SYSTEM), make_message("system", _LATER)),
                *(USER_QUESTION, make_message("system", FOLLOW_UP)),
            ]
        ),
        (_SYSTEM, _LATER, FOLLOW_UP),
        (rewrites.system_only_first,),
        lambda message, place: message["role"] == "system" and message["content"] and place,
    ),
    Feature(
        "tool calls",
        _round_of_calls(_FIRST),
        ("probe_first",),
        (rewrites.arguments_as_text,),
        _message_has("tool_calls"),
    ),
    Feature(
        "long ids",
        _round_of_calls(_FIRST | {"id": "call_of_any_length"}),
        ("probe_first",),
        (rewrites.short_ids,),
    ),
    Feature("tools", Conversation([USER_QUESTION], TOOLS), (NAME,), (rewrites.tools_in_system_message,)),
    Feature("bare tools", Conversation([USER_QUESTION], [_BARE_TOOL]), (NAME,), (rewrites.fill_in_tools,)),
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
        (rewrites.reasoning_as("thinking"), rewrites.reasoning_as("reasoning")),
    ),
    Feature(
        "content beside tool calls",
        _round_of_calls(_FIRST, content=CONTENT),
        (CONTENT,),
        (rewrites.earlier_content_as_reasoning, rewrites.content_apart),
        _message_has("content", "tool_calls"),
        ends_like=_round_of_calls(_FIRST),
    ),
    Feature(
        "content beside a second round of tool calls",
        _followed_by(_round_of_calls(_FIRST), *_round_of_calls(_SECOND, content=CONTENT).messages[1:]),
        (CONTENT,),
        (rewrites.content_apart,),
        lambda message, place: _message_has("content", "tool_calls")(message, place) and place > 2,
    ),
    Feature(
        "content and reasoning beside tool calls",
        _round_of_calls(_FIRST, content=CONTENT, reasoning=REASONING),
        (CONTENT,),
        (rewrites.content_into_reasoning,),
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
        (rewrites.content_apart_once_finished,),
        _message_has("content", "tool_calls"),
    ),
)
