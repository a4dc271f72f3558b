"""How a chat template lays a reply out. The parser, the writer and the grammar all follow this layout."""

import re
from dataclasses import dataclass
from itertools import takewhile

# The pattern of a template's tag, such as <think> or [TOOL_CALLS].
TAG = r"<[^<>\s]*>|\[/?[A-Z_]+\]"


@dataclass(frozen=True)
class ReasoningLayout:
    opening: str
    ending: str

    @property
    def opening_mark(self) -> str:
        """The tag that opens reasoning, such as <think>, without the line breaks that a model may omit."""
        return self.opening.strip()

    @property
    def ending_mark(self) -> str:
        return self.ending.strip()

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening_mark)

    def is_closed_by(self, prompt: str) -> bool:
        """Whether the prompt has turned reasoning off by ending with the closing tag, such as </think>.

        False if reasoning ends with several tags: those begin a new message, so every prompt ends with them.
        """
        return bool(re.fullmatch(TAG, self.ending_mark)) and prompt.rstrip().endswith(self.ending_mark)


@dataclass(frozen=True)
class KeyedArguments:
    """The layout of arguments that are written one by one, as in XML or Python, not as one JSON object."""

    before_first: str
    between: str
    # The text between a key and its value, and the text after the value, for strings and for other types.
    around_string: tuple[str, str]
    around_other: tuple[str, str]
    # Whether the template writes string arguments with backslash escapes, such as \n for a line break.
    escapes: bool
    # The mark around a string inside a list or an object: JSON's quote, Python's, or a tag.
    inner_quote: str = '"'

    @property
    def quotes_strings(self) -> bool:
        """Whether the text shows that an argument is a string. Otherwise only its schema does."""
        return self.around_string[0] != self.around_other[0]


@dataclass(frozen=True)
class CallLayout:
    """A reply's calls are `opening` NAME `after_name` ARGUMENTS, then `between` NAME ..., `ending`.

    Where a template repeats the tool's name or writes the call's id, these texts have the placeholders
    `features.NAME` and `features.CALL_ID`.
    """

    opening: str
    after_name: str
    # The layout of the arguments, or None if they are one JSON object.
    keyed: KeyedArguments | None
    # The text from one call's arguments to the next call's name, or None if a reply has at most one call.
    between: str | None
    ending: str
    end_token: int
    # The text after a comma or a colon inside a value, and whether the template sorts an object's keys.
    space: str = " "
    sorts_keys: bool = False
    # The texts before and after content that precedes tool calls.
    around_content: tuple[str, str] = ("", "")


@dataclass(frozen=True)
class ReplyLayout:
    """A reply is any reasoning, then content or calls, then an end token."""

    end_token: int
    content_opening: str = ""
    content_ending: str = ""
    reasoning: ReasoningLayout | None = None
    # How the chat template writes tool calls, or None if it has none or their format was not recognised.
    calls: CallLayout | None = None
    # The token that ends a reply when another message follows it, if that token is not `end_token`.
    earlier_end_token: int | None = None

    @property
    def end_tokens(self) -> set[int]:
        others = self.earlier_end_token, self.calls.end_token if self.calls else None
        return {self.end_token, *(token for token in others if token is not None)}


def common_part(first: str, second: str, backwards: bool = False) -> str:
    """The common beginning or end of two texts. Tags are compared whole, since two tags may begin alike."""
    step = -1 if backwards else 1
    atoms = (re.findall(f"(?s){TAG}|.", text)[::step] for text in (first, second))
    shared = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*atoms, strict=False))]
    return "".join(shared[::step])
