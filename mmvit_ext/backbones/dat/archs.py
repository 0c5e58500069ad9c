"""DAT's sizes, from the paper's Table 1 and the released configs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DATArch:
    """`blocks` has a letter for each: L window, S shifted, N neighbourhood, D deformable."""

    width: int
    blocks: tuple[str, str, str, str]
    groups: tuple[int, int, int, int]  # in DAT the first two are ours: it deforms only later
    window: int = 7
    image_size: int = 224  # of pretraining; it fixes the deformable bias tables
    key_strides: tuple[int, int, int, int] = (1, 1, 1, 1)
    offset_range: float = 2.0


_DEEP = ("LS", "LS", "LD" * 9, "LD")

DAT_ARCHS = {
    "nano": DATArch(32, ("LS", "LS", "LD", "LD"), (1, 1, 2, 4)),  # ours, for CPUs
    "tiny": DATArch(96, ("LS", "LS", "LD" * 3, "LD"), (1, 2, 3, 6)),
    "small": DATArch(96, _DEEP, (1, 2, 3, 6)),
    "base": DATArch(128, _DEEP, (1, 2, 4, 8)),
    "base_384": DATArch(128, _DEEP, (1, 2, 4, 8), window=12, image_size=384),
}
