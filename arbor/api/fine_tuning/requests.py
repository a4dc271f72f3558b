"""The body of the request that creates a fine-tuning job."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from arbor.api.messages import Metadata, Name
from arbor.config.run import PositiveInt, RunOptions
from arbor.config.section import Section
from arbor.errors import InvalidInput
from arbor.runs.finetune.record import JOB_OPTIONS, SHARED_OPTIONS, Job, Method
from arbor.runs.options import Layers, as_given

MAX_BATCH_SIZE = 4096


class Hyperparameters(Section):
    n_epochs: PositiveInt = 3
    batch_size: Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)] = 8
    learning_rate_multiplier: PositiveFloat = 1

    @model_validator(mode="before")
    @classmethod
    def _auto_is_the_default(cls, values: Any) -> Any:
        return {k: v for k, v in values.items() if v != "auto"} if isinstance(values, dict) else values


class DpoHyperparameters(Hyperparameters):
    beta: PositiveFloat = 0.1


class Supervised(Section):
    hyperparameters: Hyperparameters = Hyperparameters()


class DpoMethod(Section):
    hyperparameters: DpoHyperparameters = DpoHyperparameters()


class MethodChoice(Section):
    type: Method
    supervised: Supervised = Supervised()
    dpo: DpoMethod = DpoMethod()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if other := self.model_fields_set - {"type", self.type}:
            raise ValueError(f"the type is {self.type}, but {min(other)} is given")
        return self


class Wandb(Section):
    project: Name
    entity: Name | None = None
    name: Name | None = None
    tags: Annotated[list[Name], Field(max_length=64)] | None = None


class Integration(Section):
    type: Literal["wandb"]
    wandb: Wandb


class CreateJob(BaseModel):
    """OpenAI's request for a fine-tuning job. Any key that is not a field here is read as a run option."""

    model_config = ConfigDict(extra="allow")

    model: Name
    training_file: Name
    validation_file: Name | None = None
    method: MethodChoice | None = None
    # OpenAI's older place for hyperparameters, from before its API had `method`.
    hyperparameters: Hyperparameters | None = None
    integrations: Annotated[list[Integration], Field(max_length=1)] | None = None
    metadata: Metadata | None = None

    @property
    def method_name(self) -> Method:
        return self.method.type if self.method else "supervised"

    def job(self) -> Job:
        method = self.method or MethodChoice(type="supervised")
        chosen = (method.dpo if method.type == "dpo" else method.supervised).hyperparameters
        older = self.hyperparameters.model_dump(exclude_unset=True) if self.hyperparameters else {}
        if twice := older.keys() & chosen.model_fields_set:
            raise InvalidInput(f"{min(twice)} is given twice, under hyperparameters and under method")
        wandb = self.integrations[0].wandb.model_dump(exclude_none=True) if self.integrations else None
        values = chosen.model_dump() | older
        values["dpo_beta"] = values.pop("beta", None)
        return Job(self.model, self.training_file, self.validation_file, **values, wandb=wandb)

    def layers(self, server_defaults: RunOptions) -> Layers:
        """The job's run options by their source: the request, and then the server's defaults."""
        asked = as_given(self.model_extra or {})
        if misplaced := sorted(asked.keys() & DpoHyperparameters.model_fields):
            raise InvalidInput(f"{misplaced[0]} belongs under the method's hyperparameters")
        if unknown := sorted(asked.keys() - JOB_OPTIONS):
            raise InvalidInput(f"{', '.join(unknown)}: not an option of a fine-tuning job")
        return {
            "request": asked | {"resume": False} | ({"report_to": "wandb"} if self.integrations else {}),
            "server": server_defaults.model_dump(include=SHARED_OPTIONS, exclude_unset=True),
        }
