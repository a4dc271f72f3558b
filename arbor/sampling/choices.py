"""The completions, or choices, that a request asks for: how each is sampled, and how its tokens are read."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, Prompt
from arbor.chat.grammar import reply_grammar
from arbor.chat.parsing import Reply
from arbor.chat.replies import ReplyFormat, ReplyStream
from arbor.config.run import RunOptions
from arbor.errors import ContextOverflow
from arbor.sampling.models.model import Model
from arbor.sampling.requests import ChoiceDelta, SampleRequest, ServedVersion, part_id
from arbor.sampling.workers.generation import Decoding, Generation

Listener = Callable[[ChoiceDelta], None]


def usable_context(model: Model, options: RunOptions, capacity: int | None = None) -> int:
    """The most tokens that a prompt and its completion may have. `capacity` is the workers' limit."""
    return options.context_within(min(model.context_length, capacity or model.context_length))


def completion_room(
    prompt_length: int, model: Model, options: RunOptions, capacity: int | None = None
) -> int:
    """The number of tokens that may follow a prompt of this length."""
    if prompt_length >= (context := usable_context(model, options, capacity)):
        reason = f"This model's maximum context length is {context} tokens, with the reply"
        raise ContextOverflow.of(prompt_length, context - 1, reason)
    if (most := options.max_prompt_length) and prompt_length > most:
        reason = f"This run's maximum context length for a prompt (max_prompt_length) is {most} tokens"
        raise ContextOverflow.of(prompt_length, most, reason)
    return min(context - prompt_length, options.max_completion_length or context)


class Choice:
    def __init__(
        self,
        index: int,
        version: ServedVersion,
        request: SampleRequest,
        format: ReplyFormat,
        decoding: Decoding,
        listen: Listener | None,
    ) -> None:
        self._index, self._version, self._request = index, version, request
        self._format, self._listen = format, listen
        self.generation = Generation(format.prompt, decoding, self._stream_new_tokens if listen else None)
        self._stream = ReplyStream(format) if listen else None
        self._streamed = 0

    async def draw(self, generate: Callable[[Generation], Awaitable[None]]) -> None:
        """Sample this completion, and resume it if the worker stopped at a stop string inside reasoning."""
        generation, stops = self.generation, self._format.stops
        if not (stops.strings and stops.reasoning):
            await generate(generation)
        while generation.finish_reason is None:
            # Find the worker's stop strings. With a grammar it gets none, as it could not resume after one.
            text = await asyncio.to_thread(self._format.text, generation.tokens)
            watched = () if generation.decoding.grammar else stops.to_watch_after(text)
            seed = generation.decoding.sampling_seed
            seed = seed and (seed + len(generation.tokens)) % 2**31
            generation.decoding = replace(generation.decoding, stop=watched, sampling_seed=seed)
            await generate(generation)
            await asyncio.to_thread(self._decide_finish)

    def _decide_finish(self) -> None:
        """Cut the sample at a stop string in its answer, or mark it unfinished if it stopped in reasoning."""
        generation, decoding = self.generation, self.generation.decoding
        has_ended = not decoding.ignore_eos and generation.tokens[-1] in decoding.stop_token_ids
        if self._format.stop_string_in(generation.tokens):
            generation.cut(self._format.tokens_until_stop(generation.tokens))
        elif generation.finish_reason == "stop" and decoding.stop and not has_ended:
            has_room = len(generation.tokens) < decoding.max_new_tokens
            generation.finish_reason = None if has_room else "length"

    def _delta(self, reply: Reply, start: int, stop_string: str | None = None) -> ChoiceDelta:
        span = slice(start, len(self.generation.tokens))
        call_ids = [
            part_id(self._request.call_prefix, self._request.id, self._index, number)
            for number in range(len(reply.tool_calls))
        ]
        return ChoiceDelta(
            self._index, reply, self.generation, span, self._format.chat, self._version, call_ids, stop_string
        )

    def _stream_new_tokens(self, generation: Generation) -> None:
        assert self._listen and self._stream  # noqa: PT018
        self._listen(self._delta(self._stream.feed(generation.tokens[self._streamed :]), self._streamed))
        self._streamed = len(generation.tokens)

    def finish(self) -> tuple[ChoiceDelta, ChoiceDelta]:
        """Return the whole choice, and the rest of the choice that a stream has not yet sent."""
        tokens = self.generation.tokens
        reply = self._format.read(tokens)
        rest = reply.after(self._stream.shown) if self._stream else reply
        return self._delta(reply, 0, self._format.stop_string_in(tokens)), self._delta(rest, self._streamed)


def plan_choices(
    request: SampleRequest,
    prompts: list[list[int]],
    model: Model,
    options: RunOptions,
    version: ServedVersion,
    capacity: int | None = None,
    listen: Listener | None = None,
) -> list[Choice]:
    """Prepare `n` completions per prompt, as separate requests, so that each gets its own seed and worker."""
    choices: list[Choice] = []
    seeds = None if request.seed is None else random.Random(str(request.seed))
    for prompt, tokens in zip(request.prompts, prompts, strict=True):
        room = completion_room(len(tokens), model, options, capacity)
        decoding = _decoding(request, options, room, model.chat)
        # With `ignore_eos` there is no grammar, since a grammar allows nothing after the end token.
        if isinstance(prompt, Conversation) and request.rules.may_need_grammar and not decoding.ignore_eos:
            decoding = replace(decoding, grammar=reply_grammar(request.rules, prompt, tokens, model.chat))
        format = _format(request, prompt, tokens, decoding, model.chat)
        for _ in range(request.n):
            own = replace(decoding, sampling_seed=seeds.getrandbits(31)) if seeds else decoding
            choices.append(Choice(len(choices), version, request, format, own, listen))
            # The prompt's logprobs are the same for every choice, so only the first choice computes them.
            if decoding.scored_prompt_tokens:
                decoding = replace(decoding, scored_prompt_tokens=0)
    return choices


def _decoding(request: SampleRequest, options: RunOptions, room: int, chat: Chat) -> Decoding:
    defaults: dict[str, Any] = {
        "max_new_tokens": min(room, request.max_tokens or room),
        "temperature": options.temperature,
        "top_p": options.top_p,
        "top_k": options.top_k or -1,
        "repetition_penalty": options.repetition_penalty,
        "stop_token_ids": chat.end_tokens,
    }
    return Decoding(**defaults | request.decoding)


def _format(
    request: SampleRequest, prompt: Prompt, tokens: list[int], decoding: Decoding, chat: Chat
) -> ReplyFormat:
    rules = request.rules
    if not isinstance(prompt, Conversation):
        return ReplyFormat(chat, tokens, decoding.stop)
    # Allow parallel tool calls only if the template can render them when the reply is in a later prompt.
    several = rules.parallel_calls and chat.layout.calls and chat.layout.calls.between is not None
    max_tool_calls = None if several else 1
    return ReplyFormat(chat, tokens, decoding.stop, prompt, rules.callable_tools(prompt), max_tool_calls)
