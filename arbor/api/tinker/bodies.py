"""What the SDK's JSON requests have in common."""

from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field

from arbor.api.messages import Metadata
from arbor.config.section import Section

Number = Annotated[int, Field(ge=0, lt=2**63)]
Seconds = Annotated[int, Field(ge=1, le=100 * 365 * 24 * 3600)]
# The SDK reads these back as strings, whatever they were.
Labels = Annotated[Metadata, AfterValidator(lambda labels: {key: str(labels[key]) for key in labels})]


class Body(Section):
    """Each release of the SDK adds fields of its own."""

    model_config = ConfigDict(extra="ignore")
