"""Reading a logged conversation, which has the shape of a demonstration and whatever else its logger saw."""

from typing import Any

from arbor.api.anthropic.requests import CountBody
from arbor.api.fine_tuning.lines import LOG, naming, turns_in
from arbor.api.fine_tuning.pages import Json
from arbor.api.fine_tuning.shapes import PlainText, in_openai_shape
from arbor.config.section import without_nulls
from arbor.runs.written_turns import Line

# What loggers add to a message. Any other unknown key is refused, since it may be a rating or a typo.
_NOTES = {
    *("id", "message_id", "index", "timestamp", "time", "created", "created_at"),
    *("model", "usage", "finish_reason", "annotations", "metadata"),
}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking")


def logged_line(place: str, fields: Json) -> Line:
    with naming(place):
        fields = _with_completion(without_nulls(fields))
        if _is_anthropics(fields.get("messages")):
            fields |= _from_anthropic(fields)
        shaped = in_openai_shape(fields, "supervised")
        if not isinstance(shaped, PlainText):
            shaped |= {"messages": _without_greetings(list(map(_without_notes, shaped["messages"])))}
        elif not shaped.prompt:
            raise ValueError('a plain "text" does not say which part is the reply; give "messages"')
        turns = turns_in(shaped, "supervised", LOG)
        return Line(place, turns, is_cut_off=fields.get("finish_reason") == "length")


def _with_completion(fields: Json) -> Json:
    """The line, with a reply that is logged apart from its request under the key `completion`."""
    is_request = "messages" in fields or "prompt" in fields
    keys = [key for key in ("completion", "response", "output") if is_request and key in fields]
    if not keys:
        return fields
    reply, ending = fields[keys[0]], {}
    match reply:
        case {"choices": [{"message": reply} as choice]}:
            ending = {"finish_reason": choice.get("finish_reason")}
    match fields.get("messages"):
        case [*_, {"role": "assistant"} as last] if reply not in (last, last.get("content")):
            raise ValueError(f'its messages end with a reply, and "{keys[0]}" is another; keep the rated one')
    return fields | {"completion": reply} | ending


def _is_anthropics(messages: Any) -> bool:
    contents = (
        (each.get("content") for each in messages if isinstance(each, dict))
        if isinstance(messages, list)
        else ()
    )
    blocks = (block for content in contents if isinstance(content, list) for block in content)
    return any(isinstance(block, dict) and block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)


def _from_anthropic(fields: Json) -> Json:
    request: Json = {key: fields[key] for key in ("system", "tools") if key in fields}
    request |= {"model": "log", "messages": list(map(_without_notes, fields["messages"]))}
    chat = CountBody.model_validate(request).chat_fields()
    return {"messages": chat["messages"], "tools": chat["tools"], "system": None}


def _without_notes(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    return {key: value for key, value in message.items() if key not in _NOTES}


def _without_greetings(messages: list[Any]) -> list[Any]:
    """What the assistant says before the user's first message is the application's, and not the model's."""
    roles = [each.get("role") if isinstance(each, dict) else None for each in messages]
    opening = roles.index("user") if "user" in roles else 1
    return [
        {"weight": 0} | each
        if place < opening and role == "assistant" and not each.get("tool_calls")
        else each
        for place, (each, role) in enumerate(zip(messages, roles, strict=True))
    ]
