"""Match a file's tensors to a module's, and account for every one."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from .reading import Tensors

Rule = tuple[str, str | None] | tuple[str, str, Callable[[Tensor], Tensor]]
"""A pattern for the start of a key, its replacement (None drops the tensor), and a transform."""


def apply_rules(tensors: Tensors, rules: Sequence[Rule]) -> Tensors:
    """Apply, in order, every rule that matches each key."""
    converted = {}
    for key, tensor in tensors.items():
        for rule in rules:
            if not re.match(rule[0], key):
                continue
            if rule[1] is None:
                break
            key = re.sub(rule[0], rule[1], key, count=1)
            tensor = rule[2](tensor) if len(rule) == 3 else tensor
        else:
            converted[key] = tensor
    return converted


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The tensors whose keys start with `prefix`, without it."""
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def some(keys: Iterable[str]) -> str:
    """The first few of `keys`, and a count of the rest."""
    keys = list(keys)
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


@dataclass(frozen=True)
class Match:
    """Where each tensor of a file and of a module stands."""

    fitting: Tensors
    unfilled: list[str]  # in the module alone
    surplus: list[str]  # in the file alone
    misshapen: list[str]
    not_numbers: list[str]

    def problems(self) -> list[str]:
        kinds = {
            "missing from the file": self.unfilled,
            "in the file but not the model": self.surplus,
            "of another shape": self.misshapen,
            "holding NaN": self.not_numbers,
        }
        return [f"tensors {kind}: {some(keys)}" for kind, keys in kinds.items() if keys]


def match(module: nn.Module, tensors: Tensors, optional: str = "$^") -> Match:
    """Compare `tensors` with `module`. Either side may lack keys that `optional` matches."""
    own = module.state_dict()

    def needed(key: str) -> bool:
        return not (re.match(optional, key) or key.endswith("num_batches_tracked"))

    fitting, misshapen = {}, []
    for key in (key for key in own if key in tensors):
        theirs, ours = tensors[key].shape, own[key].shape
        if theirs in (ours, (*ours, 1, 1)) or ours == (*theirs, 1, 1):  # a 1×1 conv is a linear
            fitting[key] = tensors[key].reshape(ours)
        else:
            misshapen.append(f"{key} ({list(theirs)} in the file, {list(ours)} in the model)")
    return Match(
        fitting,
        unfilled=[key for key in own if key not in tensors and needed(key)],
        surplus=[key for key in tensors if key not in own and needed(key)],
        misshapen=misshapen,
        not_numbers=[
            key for key, t in fitting.items() if t.is_floating_point() and t.isnan().any()
        ],
    )
