"""Tokenising a reply that Arbor did not sample, because it is from a training file or was posted as text."""

from contextlib import suppress
from dataclasses import replace

from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, Message
from arbor.chat.parsing import ReplyParser
from arbor.errors import InvalidInput


def text_tokens(chat: Chat, prompt: str, completion: str) -> tuple[list[int], list[int]]:
    """The tokens of a prompt and its completion, without a chat template. As in TRL, EOS ends the text."""
    vocabulary = chat.vocabulary
    completion = completion.removesuffix(vocabulary.text([chat.end_of_text]))
    before = vocabulary.encode(prompt, add_special_tokens=True)
    if len(before) > 1 and before[-1] == chat.end_of_text:  # Some tokenizers end every text with EOS.
        before.pop()
    tokens = [*before, *vocabulary.encode_after(prompt, completion), chat.end_of_text]
    # Without a prompt or a BOS, nothing predicts the first token, so that token serves as the prompt.
    start = len(before) or 1
    return chat.prompt(tokens[:start]), vocabulary.require_known(tokens[start:])


def reply_tokens(chat: Chat, conversation: Conversation, reply: Message) -> list[int]:
    """The tokens that the template writes for `reply` after the conversation, including the end token."""
    return _ReplyWriter(chat, conversation, reply).tokens()


class _ReplyWriter:
    def __init__(self, chat: Chat, conversation: Conversation, reply: Message) -> None:
        self._chat, self._layout, self._conversation = chat, chat.layout, conversation
        self._prompt = chat.prompt_text(conversation)
        marks = chat.layout.reasoning
        self._is_opened = bool(marks and marks.is_opened_by(self._prompt))
        self._is_closed = bool(marks and marks.is_closed_by(self._prompt))
        self._reply = self._with_reasoning_apart(reply)
        self._reasoning = self._reply.get("reasoning_content", "")
        self._calls = reply.get("tool_calls", [])
        calls = self._layout.calls
        self._end = calls.end_token if calls and self._calls else self._layout.end_token

    def tokens(self) -> list[int]:
        if self._calls and not self._layout.calls:
            raise InvalidInput("the model's chat template cannot write tool calls")
        if self._reasoning and not self._layout.reasoning:
            raise InvalidInput("the model's chat template cannot write reasoning")
        if self._reasoning and self._is_closed:
            raise InvalidInput(
                "the model's chat template cannot write reasoning after this prompt, which turns it off; "
                'a training file can set "chat_template_kwargs": {"enable_thinking": true}'
            )
        if (text := self._as_last_turn()) is None:
            text = self._part_by_part()
        vocabulary = self._chat.vocabulary
        return vocabulary.require_known([*vocabulary.encode_after(self._prompt, text), self._end])

    def _with_reasoning_apart(self, reply: Message) -> Message:
        """Move reasoning that stands in the reply's content, between the template's tags, to its own key."""
        if not (marks := self._layout.reasoning) or self._is_closed or "reasoning_content" in reply:
            return reply
        thought, ending, content = reply["content"].lstrip().partition(marks.ending_mark)
        if not (ending and (self._is_opened or thought.startswith(marks.opening_mark))):
            return reply
        thought = thought.removeprefix(marks.opening_mark).strip("\n")
        return reply | {"content": content.lstrip("\n"), "reasoning_content": thought}

    def _as_last_turn(self) -> str | None:
        """The reply's text when the template renders it as the conversation's last message.

        None if that rendering loses a part of the reply or does not begin with the prompt, as happens with
        the many templates that drop the <think> with which their prompt ends.
        """
        with suppress(InvalidInput):
            whole = replace(self._conversation, messages=[*self._conversation.messages, self._reply])
            text = self._chat.template.render(whole, add_generation_prompt=False)
            if text.startswith(self._prompt):
                text = self._without_end(text.removeprefix(self._prompt))
                return text if self._reads_back(text) else None
        return None

    def _part_by_part(self) -> str:
        """The reply's text, joined from the template's known tags, for when rendering it whole fails."""
        layout, text = self._layout, ""
        if layout.reasoning and (self._is_opened or self._reasoning):
            opening = "" if self._is_opened else layout.reasoning.opening
            text = opening + self._reasoning + layout.reasoning.ending
        if not self._calls:
            return text + layout.content_opening + str(self._reply["content"]) + layout.content_ending
        text += self._without_end(self._chat.probe.text_after_reasoning(self._reply, layout.reasoning))
        if not self._reads_back(text):
            what = "content beside tool calls" if self._reply["content"] else "these tool calls"
            raise InvalidInput(f"the model's chat template cannot write {what} so that they can be read back")
        return text

    def _without_end(self, text: str) -> str:
        body, end, _ = text.rpartition(self._chat.vocabulary.text([self._end]))
        return body if end else text.rstrip()

    def _reads_back(self, text: str) -> bool:
        """Whether parsing `text` gives the reply again, ignoring spacing and the calls' arguments."""
        # The parser looks for calls only if given tools. A training file may list none, so pass the calls.
        parser = ReplyParser(self._chat.part_endings, "opened" if self._is_opened else "start", self._calls)
        read = parser.finish(text, has_ended=True)
        if [call.name for call in read.tool_calls] != [call["function"]["name"] for call in self._calls]:
            return False
        wanted = ["".join(part.split()) for part in (self._reasoning, self._reply["content"])]
        found = ["".join(part.split()) for part in (read.reasoning, read.content)]
        # gpt-oss writes the content before a call as reasoning, so beside calls the two are compared as one.
        return "".join(found) == "".join(wanted) if self._calls else found == wanted
