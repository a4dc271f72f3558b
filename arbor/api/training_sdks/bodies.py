"""The parts of JSON request bodies that the Tinker and Loops SDKs share, such as Adam's settings."""

import secrets
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, NonNegativeFloat, StrictInt

from arbor.api.messages import Metadata, Name
from arbor.config.run import Fraction
from arbor.config.section import ONE_OR_MORE, Section
from arbor.store.tinker_calls import OptimStepCall

Number = Annotated[int, Field(ge=0, lt=2**63)]
LORA_ALPHA = 32

Token = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Candidates = Annotated[int, Field(ge=0, le=128)]
Seconds = Annotated[int, Field(ge=1, le=100 * 365 * 24 * 3600)]
# A user's labels. Their values become strings, since the SDK reads them back as strings.
Labels = Annotated[Metadata, AfterValidator(lambda labels: {key: str(labels[key]) for key in labels})]


class Body(Section):
    """A request body that ignores unknown fields, since each release of an SDK adds some."""

    model_config = ConfigDict(extra="ignore")


class LoraSettings(Body):
    rank: Annotated[int, Field(ge=1, le=1024)]
    seed: Number | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True

    def metadata(self, base_model: str) -> dict[str, Any]:
        return {"base_model": base_model, "lora": self.model_dump(exclude={"seed"})}

    def options(self) -> dict[str, Any]:
        parts = {"all-attention": self.train_attn, "all-mlp": self.train_mlp, "lm_head": self.train_unembed}
        layers = [name for name, trained in parts.items() if trained]
        return {
            "lora_config": {"r": self.rank, "lora_alpha": LORA_ALPHA, "target_modules": layers},
            "seed": secrets.randbits(63) if self.seed is None else self.seed,
        }


class OptimizerKind(Body):
    type: Literal["adamw"] = "adamw"


class AdamParams(OptimizerKind):
    learning_rate: NonNegativeFloat = 1e-4
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    # A smaller epsilon would round to 0 in fp32.
    eps: Annotated[float, Field(ge=1e-37)] = 1e-12
    weight_decay: NonNegativeFloat = 0
    grad_clip_norm: NonNegativeFloat = 0

    def call(self) -> OptimStepCall:
        betas = self.beta1, self.beta2
        return OptimStepCall(self.learning_rate, betas, self.eps, self.weight_decay, self.grad_clip_norm)


class TextChunk(Body):
    type: Literal["encoded_text"] = "encoded_text"
    tokens: list[int]


class ModelInput(Body):
    chunks: list[TextChunk]

    def tokens(self) -> list[int]:
        return [token for chunk in self.chunks for token in chunk.tokens]


class SamplingSettings(Body):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    seed: int | None = None
    stop: Annotated[
        Annotated[list[Name], Field(max_length=32)] | Annotated[list[Token], Field(max_length=1024)] | None,
        ONE_OR_MORE,
    ] = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**30)] = -1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1

    def decoding(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": self.top_k or -1,
            "top_p": self.top_p,
        }
        if self.stop:
            fields["stop" if isinstance(self.stop[0], str) else "stop_token_ids"] = tuple(self.stop)
        return fields | {"ignore_eos": self.stop == []}


def date(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)
