"""DAT++'s sizes, from the released configs."""

import math

from ..dat.archs import DATArch

_BLOCKS = ("ND", "ND" * 2, "ND" * 9, "DD")


def _arch(
    width: int, groups: tuple[int, int, int, int], blocks: tuple[str, str, str, str]
) -> DATArch:
    return DATArch(width, blocks, groups, key_strides=(8, 4, 2, 1), offset_range=math.inf)


DATPP_ARCHS = {
    "nano": _arch(32, (1, 1, 2, 4), ("ND", "ND", "ND", "D")),  # ours, for CPUs
    "tiny": _arch(64, (1, 2, 4, 8), _BLOCKS),
    "small": _arch(96, (1, 2, 3, 6), _BLOCKS),
    "base": _arch(128, (2, 4, 8, 16), _BLOCKS),
}
