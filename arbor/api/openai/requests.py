"""The request fields and headers that the sampling routes share, and their conversion for the sampler."""

import hashlib
import json
import secrets
import string
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Depends, Header, Request
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from arbor.api.arbor_ai.names import bare_model_name
from arbor.api.episodes import Address, address_of
from arbor.api.messages import EpisodeText, JsonObject, Name, Text
from arbor.api.openai.tools import ToolChoice
from arbor.api.parsing import validated
from arbor.api.services import Server
from arbor.chat.conversation import Prompt
from arbor.chat.grammar import ReplyRules
from arbor.config.section import ONE_OR_MORE, Section, without_nulls
from arbor.errors import Forbidden, InvalidInput
from arbor.protocol.episodes import EpisodeName
from arbor.sampling.requests import DIGEST_LENGTH, SampleRequest

MAX_CHOICES = 1024
# A prompt in a body of this size takes about 2 ms to render and tokenise.
_BRIEF_BYTES = 2**12

Count = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]

_FREE_TEXT = ReplyRules()
_PASSED_TO_WORKERS = [
    *("temperature", "top_p", "top_k", "min_p", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
]

# Keys refused in `chat_template_kwargs`, since `apply_chat_template` would take them as its own arguments.
_NOT_FOR_TEMPLATES = {"chat_template", "tokenize", "return_dict", "return_tensors", "continue_final_message"}


def _for_the_template(options: dict[str, Any]) -> dict[str, Any]:
    if barred := sorted(options.keys() & _NOT_FOR_TEMPLATES):
        raise ValueError(f"{barred[0]} cannot be set")
    return options


TemplateOptions = Annotated[JsonObject, AfterValidator(_for_the_template)]


def _only(*allowed: object) -> BeforeValidator:
    """A validator that refuses all but the `allowed` values of a field."""

    def check(value: object) -> object:
        if value not in allowed:
            raise ValueError(f"only {' or '.join(json.dumps(each) for each in allowed)} is supported")
        return value

    return BeforeValidator(check)


Off = Annotated[Any, _only(False, "", {}, [])]
# The type of a request field that is accepted but has no effect, such as a label or a caching hint.
Ignored = Annotated[Any, Field(exclude=True)]
Stops = Annotated[list[Name], Field(max_length=32), ONE_OR_MORE]


class _HeaderFields(BaseModel):
    min_version: int = Field(0, ge=0, alias="x-min-policy-version")
    episode: EpisodeText | None = Field(None, alias="x-arbor-episode")
    session: str | None = Field(None, alias="x-session-id")
    retry_key: Name | None = Field(None, alias="idempotency-key")
    # OpenAI's and Anthropic's SDKs count their retries of a request in this header.
    retries: int | None = Field(None, alias="x-stainless-retry-count")


@dataclass(frozen=True)
class Headers:
    user: str | None
    address: Address | None
    # Whether the body is so small that it is quicker to work through on the event loop than in a thread.
    is_brief: bool
    # For a request with an application's key, the alias that it may sample.
    only_model: str | None
    min_version: int
    episode: str | None
    session: str | None
    retry_key: str | None
    retries: int | None


async def headers_of(request: Request, server: Server) -> Headers:
    fields = validated(_HeaderFields, dict(reversed(request.headers.items())), "header")
    user, config = request.scope["user"], server.config
    # A chat template is a program. Where users may load any model, one user's could hold up all the others.
    trusts_models = config.models is not None or not (config.api_keys or config.allow_unauthenticated)
    is_brief = trusts_models and len(await request.body()) <= _BRIEF_BYTES
    only_model = request.scope.get("only_model")
    return Headers(user, address_of(request, server, user), is_brief, only_model, **vars(fields))


async def _described_headers(
    headers: Annotated[Headers, Depends(headers_of)], _: Annotated[_HeaderFields, Header()]
) -> Headers:
    """Puts the headers into the route's OpenAPI description."""
    return headers


ArborHeaders = Annotated[Headers, Depends(_described_headers)]


class StreamOptions(Section):
    include_usage: bool = False
    include_obfuscation: Ignored = None


class SamplingBody(Section):
    model: Name
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**30)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=2)] | None = None
    stop: Stops = Field(default_factory=list)
    ignore_eos: bool = False
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: Off = False
    session_id: Text | None = None
    store: bool | None = None
    # `user` and the fields after it are labels, or hints for a hosted service. They are accepted and ignored.
    user: Text | None = None
    metadata: JsonObject | None = None
    prompt_cache_key: Text | None = None
    safety_identifier: Text | None = None
    service_tier: Text | None = None
    prompt_cache_retention: Ignored = None
    prompt_cache_options: Ignored = None
    cache_control: Ignored = None
    cache_salt: Ignored = None
    priority: Ignored = None
    request_id: Ignored = None
    usage: Ignored = None
    web_search_options: Ignored = None

    def request(
        self,
        id_prefix: str,
        headers: Headers,
        prompts: list[Prompt],
        top_logprobs: int,
        rules: ReplyRules = _FREE_TEXT,
        **rest: Any,
    ) -> SampleRequest:
        decoding = {name: value for name in _PASSED_TO_WORKERS if (value := getattr(self, name)) is not None}
        decoding |= {"stop": tuple(self.stop), "top_logprobs": top_logprobs}
        if self.top_k == 0:
            decoding["top_k"] = -1
        if self.top_p == 0:
            decoding |= {"top_p": 1.0, "top_k": 1}
        episode = self._episode(headers)
        retries = headers.retries if episode and headers.retry_key is None else None
        request = SampleRequest(
            id_prefix + self._id(headers, counts_retries=retries is not None),
            self.target(headers),
            prompts,
            seed=self.seed,
            decoding=decoding,
            rules=rules,
            min_version=headers.min_version,
            episode=EpisodeName(episode) if episode else None,
            at_address=headers.address is not None,
            helper=self._helper(headers),
            retries=retries,
            user=headers.user,
            repeatable=headers.retry_key is not None,
            is_brief=headers.is_brief,
            may_be_kept=self.store is not False,
            may_span_versions=bool(episode and EpisodeName(episode).is_for_training),
            **rest,
        )
        if request.choices > MAX_CHOICES:
            raise InvalidInput(f"a request may ask for at most {MAX_CHOICES} choices")
        if self.ignore_eos and not rules.allows_free_text:
            raise InvalidInput("a reply that must be JSON or a tool call has to end; leave ignore_eos out")
        return request

    def target(self, headers: Headers) -> str:
        """The run or model that the request is for. At an episode's address, `model` does not decide that."""
        if headers.only_model not in (None, bare_model_name(self.model)):
            raise Forbidden(f"this application's key can only sample the model {headers.only_model}")
        return headers.address.run_id if headers.address else bare_model_name(self.model)

    def _helper(self, headers: Headers) -> str | None:
        address, model = headers.address, bare_model_name(self.model)
        return model if address and address.reaches_a_helper(model) else None

    def _episode(self, headers: Headers) -> str | None:
        if headers.address:
            return headers.address.episode
        # A session's name may be any text, so it is escaped as the Python client escapes episodes' names.
        session = quote(headers.session or self.session_id or "", safe=string.punctuation)
        return headers.episode or session or None

    def _id(self, headers: Headers, counts_retries: bool) -> str:
        """The response's id. A retry, which has the same user, key, episode and body, gets the same id."""
        if headers.retry_key is None and not counts_retries:
            return secrets.token_hex(DIGEST_LENGTH)
        caller = json.dumps([headers.user, headers.retry_key, self._episode(headers), self._helper(headers)])
        how_sent = {"stream", "stream_options"}
        # An SDK's own retry has its keys in the same order, so only a user's retry needs them sorted.
        if counts_retries:
            asked = caller + self.model_dump_json(exclude=how_sent)
        else:
            asked = caller + json.dumps(self.model_dump(exclude=how_sent), sort_keys=True)
        digest = hashlib.blake2b(asked.encode(), digest_size=16).hexdigest()
        # With no idempotency key, half the response's id is random, so equal requests get distinct ids.
        return digest[:DIGEST_LENGTH] + secrets.token_hex(DIGEST_LENGTH // 2) if counts_retries else digest


class ConversationBody(SamplingBody):
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    modalities: Annotated[Any, _only(["text"])] = None
    chat_template_kwargs: TemplateOptions = Field(default_factory=dict)
    top_logprobs: TopLogprobs = 0

    def template_options(self, reasoning_effort: str | None, verbosity: str | None) -> dict[str, Any]:
        """The chat template's variables. Reasoning effort is passed under both names that templates use."""
        effort = {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}
        options = (effort if reasoning_effort else {}) | without_nulls({"verbosity": verbosity})
        return options | self.chat_template_kwargs
