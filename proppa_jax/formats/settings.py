"""What a model's `observe`, `snapshots`, `infer` and `configure` lines ask for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    data: tuple[Path, ...] = ()
    method: str | None = None
    n_samples: int | None = None
    eps: float | None = None
    # The standard deviation of each parameter's random-walk step.
    proposals: Mapping[str, float] = field(default_factory=dict)
    snapshots: tuple[Path, ...] = ()
