"""A model's replies, as the client returns them."""

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Sample:
    id: str
    text: str
    finish_reason: str
    policy_version: int
    # Under an alias, the version of it that gave the reply.
    alias_version: int | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list, hash=False)
    # The logprob of each token, or None if the request turned logprobs off.
    logprobs: list[float] | None = field(default=None, hash=False, repr=False)
    # The reply's token ids, or None unless the request had `return_token_ids`.
    token_ids: list[int] | None = field(default=None, hash=False, repr=False)
    # The reply as an entry for the next prompt's messages.
    message: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)


def read_samples(reply: dict[str, Any]) -> list[Sample]:
    return [
        Sample(
            id=f"{reply['id']}:{choice['index']}",
            text=choice["message"]["content"] or "",
            finish_reason=choice["finish_reason"],
            policy_version=reply["policy_version"],
            alias_version=reply.get("alias_version"),
            reasoning=choice["message"].get("reasoning_content", ""),
            tool_calls=[
                ToolCall(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
                for call in choice["message"].get("tool_calls", [])
            ],
            logprobs=choice["logprobs"] and [token["logprob"] for token in choice["logprobs"]["content"]],
            token_ids=choice.get("token_ids"),
            message=choice["message"],
        )
        for choice in reply["choices"]
    ]
