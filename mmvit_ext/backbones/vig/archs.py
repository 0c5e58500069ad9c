"""ViG's sizes, from the released models."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PyramidViGArch:
    widths: tuple[int, int, int, int]
    depths: tuple[int, int, int, int]


@dataclass(frozen=True)
class ViGArch:
    width: int
    depth: int

    @property
    def widths(self) -> tuple[int]:
        return (self.width,)


PVIG_ARCHS = {
    "nano": PyramidViGArch((32, 64, 96, 128), (1, 1, 2, 1)),  # ours, for CPUs
    "tiny": PyramidViGArch((48, 96, 240, 384), (2, 2, 6, 2)),
    "small": PyramidViGArch((80, 160, 400, 640), (2, 2, 6, 2)),
    "medium": PyramidViGArch((96, 192, 384, 768), (2, 2, 16, 2)),
    "base": PyramidViGArch((128, 256, 512, 1024), (2, 2, 18, 2)),
}

VIG_ARCHS = {
    "nano": ViGArch(128, 4),  # ours, for CPUs
    "tiny": ViGArch(192, 12),
    "small": ViGArch(320, 16),
    "base": ViGArch(640, 16),
}
