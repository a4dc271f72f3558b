"""What the three sampling routes have in common."""

import hashlib
import json
import uuid
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import Depends, Header
from pydantic import AfterValidator, BeforeValidator, Field

from arbor.api.dialects import bare_model_name
from arbor.api.messages import Episode, JsonObject, Name, Text
from arbor.api.services import RetryKey, User
from arbor.config.section import Section
from arbor.errors import InvalidInput
from arbor.sampling.models.chat import Prompt
from arbor.sampling.requests import SampleRequest

MAX_CHOICES = 1024

Count = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]

# transformers would take these as its own arguments. One of them replaces the template with the caller's.
_NOT_FOR_TEMPLATES = {"chat_template", "return_dict", "return_tensors", "continue_final_message"}


def _for_the_template(options: dict[str, Any]) -> dict[str, Any]:
    if barred := sorted(options.keys() & _NOT_FOR_TEMPLATES):
        raise ValueError(f"{barred[0]} cannot be set")
    return options


def _only(*allowed: object) -> BeforeValidator:
    """For a field that Arbor can honour at some values only."""

    def check(value: object) -> object:
        if value not in allowed:
            raise ValueError(f"only {' or '.join(json.dumps(each) for each in allowed)} is supported")
        return value

    return BeforeValidator(check)


Off = Annotated[Any, _only(False, "", {}, [])]


@dataclass(frozen=True)
class Headers:
    user: str | None
    min_version: int
    episode: str | None
    retry_key: str | None


async def _headers(
    user: User,
    x_min_policy_version: Annotated[int, Header(ge=0)] = 0,
    x_arbor_episode: Annotated[Episode | None, Header()] = None,
    retry_key: RetryKey = None,
) -> Headers:
    return Headers(user, x_min_policy_version, x_arbor_episode, retry_key)


ArborHeaders = Annotated[Headers, Depends(_headers)]


class StreamOptions(Section):
    include_usage: bool = False
    include_obfuscation: Off = False


class SamplingBody(Section):
    model: Name
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**30)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=2)] | None = None
    stop: Annotated[
        list[Name],
        Field(max_length=32),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = Field(default_factory=list)
    ignore_eos: bool = False
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: Off = False
    # These only label a request, or ask a hosted service to keep it.
    user: Text | None = None
    metadata: JsonObject | None = None
    prompt_cache_key: Text | None = None
    safety_identifier: Text | None = None
    service_tier: Text | None = None
    store: bool | None = None

    def request(
        self,
        id_prefix: str,
        headers: Headers,
        prompts: list[Prompt],
        top_logprobs: int,
        json_schema: str | None = None,
        **rest: Any,
    ) -> SampleRequest:
        passed = {
            "temperature",
            "top_p",
            "top_k",
            "frequency_penalty",
            "presence_penalty",
            "repetition_penalty",
            "ignore_eos",
        }
        decoding = self.model_dump(include=passed, exclude_none=True)
        decoding |= {"stop": tuple(self.stop), "top_logprobs": top_logprobs, "json_schema": json_schema}
        if self.top_k == 0:
            decoding["top_k"] = -1
        if self.top_p == 0:
            decoding |= {"top_p": 1.0, "top_k": 1}
        request = SampleRequest(
            id_prefix + self._id(headers),
            bare_model_name(self.model),
            prompts,
            seed=self.seed,
            decoding=decoding,
            min_version=headers.min_version,
            episode=headers.episode,
            user=headers.user,
            repeatable=headers.retry_key is not None,
            **rest,
        )
        if request.choices > MAX_CHOICES:
            raise InvalidInput(f"a request may ask for at most {MAX_CHOICES} choices")
        if json_schema and request.max_tool_calls != 0:
            raise InvalidInput("a reply that must be JSON cannot call tools; set tool_choice to none")
        if json_schema and self.ignore_eos:
            raise InvalidInput("a reply that must be JSON has to end; leave ignore_eos out")
        return request

    def _id(self, headers: Headers) -> str:
        """A request repeats another only if its user, key, episode and body are all the same."""
        if headers.retry_key is None:
            return uuid.uuid4().hex
        asked = json.dumps(
            [
                headers.user,
                headers.retry_key,
                headers.episode,
                self.model_dump(exclude={"stream", "stream_options"}),
            ],
            sort_keys=True,
        )
        return hashlib.blake2b(asked.encode(), digest_size=16).hexdigest()


class ConversationBody(SamplingBody):
    tool_choice: Annotated[Any, _only("auto", "none")] = "auto"
    parallel_tool_calls: bool = True
    modalities: Annotated[Any, _only(["text"])] = None
    chat_template_kwargs: Annotated[JsonObject, AfterValidator(_for_the_template)] = Field(
        default_factory=dict
    )
    top_logprobs: TopLogprobs = 0

    def max_tool_calls(self) -> int | None:
        if self.tool_choice == "none":
            return 0
        return None if self.parallel_tool_calls else 1

    def template_options(self, reasoning_effort: str | None) -> dict[str, Any]:
        """Templates know reasoning effort by one of two names."""
        effort = {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}
        return (effort if reasoning_effort else {}) | self.chat_template_kwargs


class Function(Section):
    name: Name
    description: Text | None = None
    parameters: JsonObject | None = None
    # Asks for arguments that are sure to fit. Most SDK helpers set it unasked, so it is let through.
    strict: bool | None = None

    def tool(self) -> dict[str, Any]:
        return {
            "type": "function",
            "function": self.model_dump(include={"name", "description", "parameters"}, exclude_none=True),
        }


class JsonSchema(Section):
    name: Text | None = None
    description: Text | None = None
    definition: JsonObject | None = Field(default=None, alias="schema")
    strict: bool | None = None


def schema_text(kind: Literal["text", "json_object", "json_schema"], schema: JsonSchema | None) -> str | None:
    if kind == "json_schema":
        if not schema or schema.definition is None:
            raise InvalidInput("a format of type json_schema needs a schema")
        return json.dumps(schema.definition)
    return '{"type": "object", "additionalProperties": true}' if kind == "json_object" else None
