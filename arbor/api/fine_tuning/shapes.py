"""Converting the common shapes of training data, such as TRL's, ShareGPT's and Alpaca's, into OpenAI's.

Text that must get no chat template becomes a `PlainText`. A line that fits no shape raises ValueError.
"""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, Field

from arbor.api.fine_tuning.pages import Json
from arbor.api.messages import Text
from arbor.chat.layout import common_part
from arbor.config.section import without_nulls
from arbor.runs.finetune.record import Method
from arbor.runs.written_turns import Turns

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function_response"], "tool"),
    "human": "user",
}
_RATING_KEYS = ("label", "kto_tag", "reward")
_DISLIKES = {"false", "bad", "negative", "down", "thumbsdown", "dislike", "disliked", "\N{THUMBS DOWN SIGN}"}
_EXPECTED = {
    "supervised": '"messages", "conversations", "text", "prompt" and "completion", '
    'or "instruction" and "output"',
    "dpo": '"chosen" and "rejected", or "input", "preferred_output" and "non_preferred_output"',
}


class PlainText(BaseModel):
    """An example that is trained as it stands, with no chat template. For DPO it has two completions."""

    prompt: Text
    completions: list[Annotated[str, Field(min_length=1)]]

    def turns(self) -> Turns:
        return [(self.prompt, completion) for completion in self.completions]


def methods_of(line: Json) -> list[Method]:
    """The training methods ("supervised", "dpo" or both) that a training file's line has the keys for."""
    keys = without_nulls(line).keys()
    has_reply = keys & {"completion", "output", "text"}
    if not keys & {"chosen", "rejected", "preferred_output", "non_preferred_output"}:
        return ["supervised"] if has_reply or keys & _CONVERSATION_KEYS else []
    # Beside a preference pair, a conversation that does not end with the assistant is only the pair's prompt.
    conversation = _conversation_in(line)
    is_answered = isinstance(conversation, list) and _role(_from_sharegpt(conversation[-1])) == "assistant"
    return ["dpo", "supervised"] if has_reply or is_answered else ["dpo"]


def in_openai_shape(line: Json, method: Method) -> Json | PlainText:
    line = without_nulls(line)
    if method not in (methods := methods_of(line)):
        if methods:
            raise ValueError(f"it is an example for the method {methods[0]}, not for {method}")
        raise ValueError(f"it must have {_EXPECTED[method]}; its keys are {', '.join(line)[:200] or 'none'}")
    if media := [key for key in ("image", "images", "audios", "videos") if line.get(key)]:
        raise ValueError(f"{media[0]}: only text can be trained")
    return _demonstration(line) if method == "supervised" else _preference(line)


def require_not_disliked(line: Json) -> None:
    """Refuse a line that is rated as bad, which a demonstration's loss would teach all the same."""
    # Beside a plain "text", a label is the class of a data set for classification.
    is_rated = bool(methods_of(line | {"text": None}))
    for key in _RATING_KEYS if is_rated else ():
        if _is_dislike(rating := line.get(key)):
            raise ValueError(
                f"its {key} of {json.dumps(rating)} marks a bad reply, and unpaired preferences are for "
                f"`arbor train --logs`. For a job, leave such lines out, or drop {key} if it is no rating"
            )


def _is_dislike(rating: Any) -> bool:
    try:
        return float(rating) <= 0
    except (TypeError, ValueError, OverflowError):
        return isinstance(rating, str) and re.sub(r"[\s_-]", "", rating.lower()) in _DISLIKES


def _demonstration(line: Json) -> Json | PlainText:
    for key in _CONVERSATION_KEYS:
        if key in line:
            messages = _messages(line[key])
            if "completion" in line and messages and _role(messages[-1]) != "assistant":
                messages += _messages(line["completion"], "assistant")
            return _chat_example(line, messages)
    if {"instruction", "output"} <= line.keys():
        return _chat_example(line, [*_alpaca_prompt(line), *_messages(line["output"], "assistant")])
    if {"prompt", "completion"} <= line.keys():
        if _is_plain(line, line["prompt"], line["completion"]):
            return PlainText(prompt=line["prompt"], completions=[line["completion"]])
        prompt = _messages(line["prompt"], "user")
        completion = _joined(prompt, _messages(line["completion"], "assistant"))[len(prompt) :]
        untrained = [each | {"weight": 0} if _role(each) == "assistant" else each for each in prompt]
        return _chat_example(line, untrained + completion)
    # A line's "text" is a whole example only if it contains the line's prompt. If not, it is just a reply.
    if "text" in line and str(line.get("prompt", line.get("instruction", ""))) in str(line["text"]):
        return PlainText(prompt="", completions=[line["text"]])
    raise ValueError(f"it must have {_EXPECTED['supervised']}; its keys are {', '.join(line)[:200]}")


def _preference(line: Json) -> Json | PlainText:
    if "preferred_output" in line or "non_preferred_output" in line:
        return line
    if not {"chosen", "rejected"} <= line.keys():
        raise ValueError('it must have both "chosen" and "rejected"')
    pair = [line["chosen"], line["rejected"]]
    prompt: Any = line.get("prompt")
    if "instruction" in line:
        prompt = _alpaca_prompt(line)
    elif prompt is None:
        prompt = _conversation_in(line)
    if _is_plain(line, "" if prompt is None else prompt, *pair):
        return _plain_pair(line) if prompt is None else PlainText(prompt=prompt, completions=pair)
    chosen, rejected = (_messages(each, "assistant") for each in pair)
    # As in TRL, the messages that two whole conversations share are their prompt, even if "prompt" is given.
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if not shared and prompt is None:
        raise ValueError('it has no "prompt", and "chosen" and "rejected" do not begin alike')
    messages = chosen[:shared] or _messages(prompt, "user")
    if shared and isinstance(prompt, list):
        messages = _joined(_messages(prompt), messages)
    if len(chosen) > shared + 1 or len(rejected) > shared + 1:
        raise ValueError('"chosen" and "rejected" must differ in their last message alone')
    outputs = {"preferred_output": chosen[shared:], "non_preferred_output": rejected[shared:]}
    return {"input": _chat_example(line, messages)} | outputs


def _conversation_in(line: Json) -> Any:
    return next((line[key] for key in _CONVERSATION_KEYS if line.get(key)), None)


def _is_plain(line: Json, *parts: Any) -> bool:
    """Whether an example can do without a chat template: its parts are text, and it has no system message."""
    return all(isinstance(part, str) for part in parts) and not line.get("system")


def _plain_pair(line: Json) -> PlainText:
    """Split two whole texts into a shared prompt and two completions, at the first word that differs."""
    if other := sorted(line.keys() & {"question", "query", "input", "context"}):
        raise ValueError(f'it has no "prompt"; if "{other[0]}" is that, rename it')
    pair = [line["chosen"], line["rejected"]]
    shared = common_part(*pair)
    if not (prompt := shared.rpartition(" ")[0] or shared):
        raise ValueError('it has no "prompt", and "chosen" and "rejected" do not begin alike')
    return PlainText(prompt=prompt, completions=[each.removeprefix(prompt) for each in pair])


def _alpaca_prompt(line: Json) -> list[Any]:
    parts = [line["instruction"], line.get("input", ""), line.get("context", "")]
    history = line.get("history", [])
    if not all(isinstance(part, str) for part in parts):
        raise ValueError('"instruction" and "input" must be text')
    # In Alpaca data, "text" repeats the example. A "text" without the instruction may be input we would drop.
    if "input" not in line and parts[0] not in str(line.get("text", parts[0])):
        raise ValueError('if its "text" belongs to the prompt, rename that to "input"')
    if not (isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history)):
        raise ValueError('"history" must be a list of pairs')
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return [*earlier, {"role": "user", "content": "\n\n".join(filter(None, parts))}]


def _chat_example(line: Json, messages: list[Any]) -> Json:
    if system := line.get("system"):
        messages = _joined([{"role": "system", "content": system}], messages)
    tools = _from_json_text("tools", line.get("tools") or line.get("functions"))
    if isinstance(tools, list):
        tools = [_as_function(tool) if isinstance(tool, dict) and "name" in tool else tool for tool in tools]
    return {"messages": messages, "tools": tools, "chat_template_kwargs": line.get("chat_template_kwargs")}


def _as_function(fields: Json) -> Json:
    return {"type": "function", "function": {key: value for key, value in fields.items() if key != "type"}}


def _messages(value: Any, role: str | None = None) -> list[Any]:
    """A list of messages in OpenAI's shape. If `role` is given, `value` may also be a text or one message."""
    if role and not isinstance(value, list):
        value = [value if isinstance(value, dict) else {"role": role, "content": value}]
    if not isinstance(value, list):
        raise ValueError("a conversation must be a list of messages")
    return list(map(_from_sharegpt, value))


def _from_sharegpt(message: Any) -> Any:
    if not (isinstance(message, dict) and isinstance(speaker := message.get("from"), str)):
        return message
    rest = {key: value for key, value in message.items() if key not in ("from", "value")}
    parts = {"content": message.get("value")}
    if speaker == "function_call":
        calls = _from_json_text("function_call", message.get("value"))
        parts = {
            "tool_calls": [{"function": call} for call in (calls if isinstance(calls, list) else [calls])]
        }
    return {"role": _SHAREGPT_ROLES.get(speaker.lower(), speaker.lower())} | parts | rest


def _role(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None


def _joined(prompt: list[Any], messages: list[Any]) -> list[Any]:
    """Append `messages` to `prompt` without repeating the end of the prompt, as some data sets do."""
    again = max(
        count for count in range(len(prompt) + 1) if prompt[len(prompt) - count :] == messages[:count]
    )
    return [*prompt, *messages[again:]]


def _from_json_text(key: str, value: Any) -> Any:
    """Parse a value if it is JSON text, which is how data sets in Arrow keep objects of varying shape."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{key}: it is not valid JSON ({error})") from None
