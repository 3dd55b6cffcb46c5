"""Why a record is rejected."""

from pydantic import BaseModel


class Verdict(BaseModel):
    stage: str
    reason: str
    value: float | None = None
    threshold: float | None = None
    duplicate_of: str | None = None
    detail: str | None = None
