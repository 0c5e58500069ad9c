"""Checks of the options that several families take."""

from collections.abc import Callable, Sequence
from typing import Any

from ..errors import require

STAGES = 4


def is_int(value: object, low: int, high: float = float("inf")) -> bool:
    return isinstance(value, int) and low <= value <= high


def stage_indices(value: int | Sequence[int]) -> tuple[int, ...]:
    indices = tuple(value) if isinstance(value, Sequence) else (value,)
    valid = all(is_int(i, -STAGES, STAGES - 1) for i in indices)
    stages = tuple(i % STAGES for i in indices) if valid else ()
    distinct = stages and len(set(stages)) == len(stages)
    require(distinct, "out_indices", value, "one or more distinct stages from 0 to 3")
    return stages


def per_stage(
    name: str, value: Any, valid: Callable[[Any], object], accepted: str
) -> tuple[Any, ...]:
    """An option given once for all stages, or as one value for each."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * STAGES
    fits = len(values) == STAGES and all(map(valid, values))
    require(fits, name, value, f"{accepted}, once or for each of the {STAGES} stages")
    return values


def switches(name: str, value: bool | Sequence[bool]) -> tuple[bool, ...]:
    return per_stage(name, value, lambda on: isinstance(on, bool), "True or False")
