"""Chat messages as clients send them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from arbor.sampling.chat import Message

# The constraint makes pydantic refuse lone surrogates, which JSON allows and UTF-8 does not.
Text = Annotated[str, Field(min_length=0)]
Name = Annotated[str, Field(min_length=1, max_length=1024)]
# It travels in a header too, where anything else would not arrive as it was sent.
Episode = Annotated[Name, Field(pattern=r"^[!-~]+$")]


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"only text parts are supported, not {kind}")
    return "".join(part["text"] for part in content)


class ChatMessage(BaseModel):
    # Clients echo whole reply objects, with fields such as `refusal` and `annotations`.
    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text, BeforeValidator(_join_parts)]

    def plain(self) -> Message:
        return {"role": "system" if self.role == "developer" else self.role, "content": self.content}


Messages = Annotated[list[ChatMessage], Field(min_length=1)]
