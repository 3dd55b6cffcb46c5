"""manifest.json. Its paths are relative to OUTPUT."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 1


class Stage(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    name: str
    unit: str
    entered: int = Field(alias="in")
    rejected: int
    reasons: dict[str, int]


class Table(BaseModel):
    rows: int
    files: list[str]


class Work(BaseModel):
    measured: int = 0
    model_calls: int = 0


class Manifest(BaseModel):
    format: int = FORMAT
    flow: str
    version: str
    created: str
    source: str
    settings: dict[str, Any]
    stages: list[Stage]
    tables: dict[str, Table]
    work: Work
    report: str
    warnings: list[str] = []
