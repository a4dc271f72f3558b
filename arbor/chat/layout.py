"""How a chat template lays a reply out. Replies are read, written and held to a grammar by this."""

import re
from dataclasses import dataclass
from itertools import takewhile

# Such as <think> or [TOOL_CALLS].
TAG = r"<[^<>\s]*>|\[/?[A-Z_]+\]"


@dataclass(frozen=True)
class ReasoningLayout:
    opening: str
    ending: str

    @property
    def opening_mark(self) -> str:
        """The opening without the template's line breaks, which a model may not reproduce."""
        return self.opening.strip()

    @property
    def ending_mark(self) -> str:
        return self.ending.strip()

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening_mark)

    def is_closed_by(self, prompt: str) -> bool:
        """Whether the prompt has turned reasoning off by closing it.

        An ending of several tags never counts, since it begins a new message, as every prompt's end does.
        """
        return bool(re.fullmatch(TAG, self.ending_mark)) and prompt.rstrip().endswith(self.ending_mark)


@dataclass(frozen=True)
class KeyedArguments:
    """Arguments that are written one by one, as in XML or Python, and not as one JSON object."""

    before_first: str
    between: str
    # From the key to its value, and after the value.
    around_string: tuple[str, str]
    around_other: tuple[str, str]
    # Whether strings have backslash escapes.
    escapes: bool


@dataclass(frozen=True)
class CallLayout:
    """A reply's calls are `opening` NAME `after_name` ARGUMENTS, then `between` NAME ..., `ending`.

    Where a template repeats the name or writes the call's id, these texts have the probe's words for them.
    """

    opening: str
    after_name: str
    # None for one JSON object.
    keyed: KeyedArguments | None
    # None if the template writes only one call.
    between: str | None
    ending: str
    end_token: int
    # What content stands between when it leads up to calls.
    around_content: tuple[str, str] = ("", "")


@dataclass(frozen=True)
class ReplyLayout:
    """A reply is any reasoning, then content or calls, then an end token."""

    end_token: int
    content_opening: str = ""
    content_ending: str = ""
    reasoning: ReasoningLayout | None = None
    # None if the template has no calls, or writes them in a way that is not understood here.
    calls: CallLayout | None = None
    # What ends a reply that another message follows, if that differs.
    earlier_end_token: int | None = None

    @property
    def end_tokens(self) -> set[int]:
        others = self.earlier_end_token, self.calls.end_token if self.calls else None
        return {self.end_token, *(token for token in others if token is not None)}


def common_part(first: str, second: str, backwards: bool = False) -> str:
    """Their common beginning or end. A tag is compared as a whole, since two may begin or end alike."""
    step = -1 if backwards else 1
    atoms = (re.findall(f"(?s){TAG}|.", text)[::step] for text in (first, second))
    shared = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*atoms, strict=False))]
    return "".join(shared[::step])
