"""How much an operator works on at once."""

from torch import Tensor

# On a CPU a tile should stay in cache, and under the size from which malloc maps fresh pages. On
# an accelerator it should be large enough to hide the cost of launching kernels.
_CPU_ELEMENTS = 3 << 19
_ACCELERATOR_ELEMENTS = 1 << 25


def tile_elements(x: Tensor) -> int:
    """The most elements that one temporary should hold on the device of `x`."""
    return _CPU_ELEMENTS if x.device.type == "cpu" else _ACCELERATOR_ELEMENTS


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def even_slices(total: int, most: int) -> list[slice]:
    """The fewest near-equal slices of range(total) that hold at most `most` items, or one, each."""
    size = max(1, ceil_div(total, max(1, ceil_div(total, max(1, most)))))
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]
