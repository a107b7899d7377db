"""What a ledger must hold."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from .metrics import COSTS, MACHINE, WORKLOAD

_Text = Annotated[str, Field(pattern=r"\S")]
_Texts = Annotated[list[_Text], Field(min_length=1)]


class _Record(BaseModel):
    model_config = ConfigDict(strict=True)


class _Precondition(_Record):
    metric: Literal[(*MACHINE, *WORKLOAD)]  # type: ignore[valid-type]
    op: Literal["<", "<=", "==", ">=", ">"]
    threshold: float


class _Claim(_Record):
    metric: Literal[COSTS]  # type: ignore[valid-type]
    low: Annotated[float, Field(gt=1)]
    high: float
    device: _Text


class _Fixtures(_Record):
    baseline_db: _Text
    optimized_db: _Text
    description_md: _Text


class _Entry(_Record):
    id: _Text
    technique: _Text
    description: _Text
    source_citation: _Text
    advice: _Text
    bottleneck_type: Literal["compute", "memory_transfer", "latency", "api_overhead", "mixed"]
    status: Literal["measured", "reported", "needs_gpu"]
    preconditions: Annotated[list[_Precondition], Field(min_length=1)]
    failure_modes: _Texts
    tests: _Texts
    captures: list[_Text] | None = None
    measured_speedup_range: _Claim | None = None
    fixture_pair: _Fixtures | None = None

    @model_validator(mode="after")
    def _claims_only_what_is_measured(self) -> "_Entry":
        claim = self.measured_speedup_range
        if {claim is not None, self.fixture_pair is not None} != {self.status == "measured"}:
            raise ValueError("a measured entry, and no other, has a measured_speedup_range and a fixture_pair")
        if claim and claim.low > claim.high:
            raise ValueError("low is above high")
        return self


class _Ledger(_Record):
    format: Literal[1]
    optimizations: Annotated[list[_Entry], Field(min_length=1)]

    @field_validator("optimizations")
    @classmethod
    def _ids_differ(cls, entries: list[_Entry]) -> list[_Entry]:
        names = [entry.id for entry in entries]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"the id {min(twice)} is used twice")
        return entries


def problems(ledger: Any) -> list[str]:
    """Each breach of the schema, with its place."""
    try:
        _Ledger.model_validate(ledger)
    except ValidationError as error:
        return [f"{'.'.join(map(str, error['loc'])) or 'the file'}: {error['msg']}" for error in error.errors()]
    return []
