"""ConViT's sizes, from the released models."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConViTArch:
    heads: int  # a square, so that they start as the taps of a convolution
    head_width: int = 48
    depth: int = 12
    gpsa_blocks: int = 10


CONVIT_ARCHS = {
    "nano": ConViTArch(4, head_width=32, depth=4, gpsa_blocks=3),  # ours, for CPUs
    "tiny": ConViTArch(4),
    "small": ConViTArch(9),
    "base": ConViTArch(16),
}
