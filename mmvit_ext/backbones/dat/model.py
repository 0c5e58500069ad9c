"""The DAT backbone."""

from collections import OrderedDict
from typing import Any

from torch import nn

from ...layers.basic import Mlp, PatchConv, TransformerBlock
from ...layers.deformable_attention import DeformableAttention
from ...layers.window_attention import WindowAttention
from ...ops.tiling import ceil_div
from ...registry import MODELS
from ...weights.reading import Tensors
from ..base import STAGES, Backbone, Stage
from .convert import convert_dat

_HEAD_WIDTH = 32
_OFFSET_KERNELS = (9, 7, 5, 3)


def _embed(in_channels: int, out_channels: int, size: int, bias: bool) -> nn.Module:
    conv = PatchConv(in_channels, out_channels, size, bias)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.LayerNorm(out_channels)))


@MODELS.register_module()
class DAT(Backbone):
    """DAT, exact to the released classifiers at their own size. Takes `Backbone`'s arguments.

    As in the released code, convolutions and linear maps start from PyTorch's defaults.
    """

    family = "dat"

    def __init__(self, arch: str = "tiny", **common: Any) -> None:
        super().__init__(arch, **common)
        widths = [self.spec.width << s for s in range(STAGES)]
        rates = self.drop_rates(sum(map(len, self.spec.blocks)))
        stages = [
            Stage(
                _embed(width // 2, width, 2, bias=False) if s else None,
                (
                    TransformerBlock(width, self._attention(kind, s), Mlp(width), next(rates))
                    for kind in self.spec.blocks[s]
                ),
            )
            for s, width in enumerate(widths)
        ]
        self.assemble(_embed(self.in_channels, widths[0], 4, bias=True), stages, widths)

    def _attention(self, kind: str, stage: int) -> nn.Module:
        spec = self.spec
        width = spec.width << stage
        heads = width // _HEAD_WIDTH
        if kind != "D":
            shift = ceil_div(spec.window, 2) if kind == "S" else 0  # Swin rounds down
            return WindowAttention(width, heads, spec.window, shift=shift, table_std=0.01)
        return DeformableAttention(
            width,
            heads,
            spec.groups[stage],
            kernel=_OFFSET_KERNELS[stage],
            key_stride=1,
            offset_range=2,
            offsets=True,
            table_side=2 * (spec.image_size >> (stage + 2)) - 1,
        )

    def convert(self, tensors: Tensors) -> Tensors:
        return convert_dat(tensors)
