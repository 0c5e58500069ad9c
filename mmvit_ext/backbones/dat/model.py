"""The DAT backbone."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import nn

from ...errors import require
from ...layers.basic import Mlp, PatchConv, SpatialMean, TransformerBlock, named
from ...layers.deformable_attention import DeformableAttention
from ...layers.neighbourhood_attention import NeighbourhoodAttention
from ...layers.window_attention import WindowAttention
from ...ops.tiling import ceil_div
from ...registry import MODELS
from ...weights.reading import Tensors
from ..base import Backbone, Stage
from ..options import STAGES, is_int, per_stage, switches
from .convert import convert_dat

_HEAD_WIDTH = 32
_OFFSET_KERNELS = (9, 7, 5, 3)


@MODELS.register_module()
class DAT(Backbone):
    """DAT, exact to the released classifiers at their own size.

    Takes `Backbone`'s arguments, and these, each given once or for each stage. As in the released
    code, convolutions and linear maps start from PyTorch's defaults.

    Args:
        attention: letters that repeat to fill the stage: L window, S shifted window,
            N neighbourhood, D deformable.
        key_stride: deformable attention has one key for this many cells along each axis.
        offset_range: the most that a key moves, in half key spacings. With `math.inf`, keys move
            freely and are clamped to the map.
        offsets: False keeps the keys on their grid.
        position_bias: False removes deformable attention's bias.
    """

    family = "dat"
    deformable: ClassVar[type[DeformableAttention]] = DeformableAttention

    def __init__(
        self,
        arch: str = "tiny",
        *,
        attention: str | Sequence[str] | None = None,
        key_stride: int | Sequence[int] | None = None,
        offset_range: float | Sequence[float] | None = None,
        offsets: bool | Sequence[bool] = True,
        position_bias: bool | Sequence[bool] = True,
        **common: Any,
    ) -> None:
        super().__init__(arch, **common)
        spec = self.spec
        kinds = self._kinds(spec.blocks if attention is None else attention)
        strides = spec.key_strides if key_stride is None else key_stride
        ranges = spec.offset_range if offset_range is None else offset_range
        self.key_stride = per_stage("key_stride", strides, lambda n: is_int(n, 1), "1 or more")
        self.offset_range = per_stage(
            "offset_range", ranges, lambda r: isinstance(r, int | float) and r > 0, "above 0"
        )
        self.offsets = switches("offsets", offsets)
        self.position_bias = switches("position_bias", position_bias)
        widths = [spec.width << s for s in range(STAGES)]
        rates = self.drop_rates(sum(map(len, kinds)))
        stages = [
            Stage(
                self.make_downsample(width) if s else None,
                (
                    self.make_block(width, self._attention(kind, s), next(rates))
                    for kind in kinds[s]
                ),
            )
            for s, width in enumerate(widths)
        ]
        self.assemble(self.make_stem(widths[0]), stages, widths)

    def _kinds(self, attention: str | Sequence[str]) -> list[str]:
        patterns = per_stage(
            "attention",
            attention,
            lambda p: isinstance(p, str) and p and set(p) <= set("LSND"),
            "letters from L, S, N and D",
        )
        depths = [len(blocks) for blocks in self.spec.blocks]
        kinds = [p * (depth // len(p)) for p, depth in zip(patterns, depths, strict=True)]
        require(
            list(map(len, kinds)) == depths, "attention", attention, f"able to fill {depths} blocks"
        )
        return kinds

    def _attention(self, kind: str, stage: int) -> nn.Module:
        spec = self.spec
        width = spec.width << stage
        heads = width // _HEAD_WIDTH
        if kind == "N":
            return NeighbourhoodAttention(width, heads, spec.window | 1)
        if kind != "D":
            shift = ceil_div(spec.window, 2) if kind == "S" else 0  # Swin rounds down
            return WindowAttention(width, heads, spec.window, shift=shift, table_std=0.01)
        table_side = 2 * (spec.image_size >> (stage + 2)) - 1
        return self.deformable(
            width,
            heads,
            spec.groups[stage],
            kernel=_OFFSET_KERNELS[stage],
            key_stride=self.key_stride[stage],
            offset_range=self.offset_range[stage],
            offsets=self.offsets[stage],
            table_side=table_side if self.position_bias[stage] else None,
        )

    def make_stem(self, width: int) -> nn.Module:
        return named(conv=PatchConv(self.in_channels, width, 4), norm=nn.LayerNorm(width))

    def make_downsample(self, width: int) -> nn.Module:
        return named(conv=PatchConv(width // 2, width, 2, bias=False), norm=nn.LayerNorm(width))

    def make_block(self, width: int, attn: nn.Module, drop_rate: float) -> nn.Module:
        return TransformerBlock(width, attn, Mlp(width), drop_rate)

    def make_head(self, width: int, classes: int) -> nn.Module:
        return named(norm=nn.LayerNorm(width), pool=SpatialMean(), fc=nn.Linear(width, classes))

    def convert(self, tensors: Tensors) -> Tensors:
        return convert_dat(tensors)
