"""The run option `chat_template`: a template in place of the model's own."""

import difflib
import importlib.util
import re
from pathlib import Path

from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation
from arbor.chat.features import USER_QUESTION
from arbor.errors import Forbidden, InvalidInput


def template_text(option: str, only_by_name: bool) -> str:
    """The Jinja text for the option `chat_template`, which is Jinja or the name of a template in trl."""
    if "{{" in option:
        if only_by_name:
            raise Forbidden(
                "chat_template: a server whose config lists its models takes a template only by name"
            )
        return option
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin  # noqa: PT018
    files = {file.stem: file for file in Path(trl.origin).parent.glob("chat_templates/*.jinja")}
    if option not in files:
        similar = difflib.get_close_matches(option[:100], files) or ["qwen3_instruct_2507"]
        raise InvalidInput(
            f"chat_template: {option[:100]!r} is neither Jinja nor the name of one of trl's templates, "
            f"such as {', '.join(similar)}"
        )
    return files[option].read_text("utf-8")


def require_usable_template(chat: Chat) -> None:
    """Refuse a template whose end-of-turn tag is not in the vocabulary, as sampling would not stop there."""
    chat.prompt_text(Conversation([USER_QUESTION]))
    ending = chat.probe.ending_of_content()
    if re.search(r"<\S+>", ending) and not chat.vocabulary.tags_in(ending):
        raise InvalidInput(
            f"chat_template: it ends a reply with {ending.strip()!r}, which is not a token of this model; "
            f"choose one that ends with {chat.tokenizer.eos_token} or another of its special tokens"
        )
