"""The base of everything that is stored as JSON."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable and hashable. An unknown field is refused, since ignoring it may change answers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
