"""The base of families that work at stride 16 throughout."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from torch import Tensor, nn

from ..errors import require
from ..layers.pyramid import Pyramid
from .base import Backbone
from .options import STAGES, is_int


class SingleScaleBackbone(Backbone):
    """Four chosen blocks end the stages, and a pyramid takes their maps to the usual strides.

    The pyramid has no pretrained weights, so it is trained whatever is frozen.
    """

    def assemble_blocks(
        self, stem: nn.Module, blocks: Iterable[nn.Module], width: int, ends: Sequence[int] | None
    ) -> None:
        """`ends` is the `out_blocks` option; by default each stage has a quarter of the blocks."""
        self.stem, self.blocks = stem, nn.ModuleList(blocks)
        depth = len(self.blocks)
        ends = [depth * (i + 1) // STAGES - 1 for i in range(STAGES)] if ends is None else ends
        valid = isinstance(ends, Sequence) and all(is_int(end, 0, depth - 1) for end in ends)
        valid = valid and len(ends) == STAGES and list(ends) == sorted(ends)
        require(valid, "out_blocks", ends, f"{STAGES} blocks from 0 to {depth - 1}, in order")
        require(
            not self.num_classes or ends[-1] == depth - 1,
            "out_blocks",
            ends,
            "left out of a classifier",
        )
        self.out_blocks = tuple(ends)
        self.pyramid = Pyramid(width, self.out_indices)
        self.finish(self.pyramid.widths)

    def steps(self) -> list[list[nn.Module]]:
        blocks = list(self.blocks)
        return [blocks[last + 1 : end + 1] for last, end in pairwise((-1, *self.out_blocks))]

    def to_level(self, x: Tensor, level: int, image_size: tuple[int, int]) -> Tensor:
        return self.pyramid(x, level, image_size)

    def _fixed_modules(self) -> Iterator[nn.Module]:
        yield from super()._fixed_modules()
        yield from list(self.blocks)[self.out_blocks[-1] + 1 :]
