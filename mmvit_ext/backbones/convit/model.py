"""The ConViT backbone."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...errors import require
from ...layers.basic import initialise
from ...registry import MODELS
from ...weights.reading import Tensors
from ..options import is_int
from ..single_scale import SingleScaleBackbone
from .blocks import GatedBlock, GatedPositionalAttention, Head, OrdinaryBlock, Stem, Tokens
from .convert import convert_convit


@MODELS.register_module()
class ConViT(SingleScaleBackbone):
    """ConViT, exact to the official and timm weights at 224 px.

    Takes `Backbone`'s arguments, and these.

    Args:
        gpsa_blocks: how many of the first blocks have gated positional attention.
        locality_strength: how sharply each head starts focused on its tap (the paper's α).
        initial_gate: the gate's starting logit (λ); its sigmoid weights the positional term.
        out_blocks: the four blocks that feed the pyramid.
    """

    family = "convit"

    def __init__(
        self,
        arch: str = "small",
        *,
        gpsa_blocks: int | None = None,
        locality_strength: float = 1.0,
        initial_gate: float = 1.0,
        out_blocks: Sequence[int] | None = None,
        **common: Any,
    ) -> None:
        super().__init__(arch, **common)
        spec = self.spec
        gated = spec.gpsa_blocks if gpsa_blocks is None else gpsa_blocks
        require(is_int(gated, 0, spec.depth), "gpsa_blocks", gated, f"from 0 to {spec.depth}")
        for name, value in (
            ("locality_strength", locality_strength),
            ("initial_gate", initial_gate),
        ):
            require(
                isinstance(value, int | float) and math.isfinite(value), name, value, "a number"
            )
        width = spec.heads * spec.head_width
        blocks = [
            GatedBlock(width, spec.heads, rate)
            if i < gated
            else OrdinaryBlock(width, spec.heads, rate, first=i == gated)
            for i, rate in enumerate(self.drop_rates(spec.depth))
        ]
        self.assemble_blocks(Stem(self.in_channels, width), blocks, width, out_blocks)
        initialise(self, partial(nn.init.normal_, std=0.02), nn.Linear)
        for module in self.modules():
            if isinstance(module, GatedPositionalAttention):
                module.start_as_convolution(locality_strength, initial_gate)

    def as_map(self, state: Tokens) -> Tensor:
        return state.patches

    def make_head(self, width: int, classes: int) -> nn.Module:
        return Head(width, classes)

    def convert(self, tensors: Tensors) -> Tensors:
        return convert_convit(tensors)
