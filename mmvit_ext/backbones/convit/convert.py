"""The official and timm key names, which are the same, to ours."""

import math

from torch import Tensor

from ...weights.loading import apply_rules
from ...weights.reading import Tensors


def _as_grid(embedding: Tensor) -> Tensor:
    """[1, side², C] to [1, C, side, side]; any other shape is left for the loader to report."""
    side = math.isqrt(embedding.shape[1]) if embedding.ndim == 3 else 0
    square = side and side * side == embedding.shape[1]
    return embedding.mT.unflatten(2, (side, side)) if square else embedding


def convert_convit(tensors: Tensors) -> Tensors:
    gated = sum(key.endswith(".gating_param") for key in tensors)
    return apply_rules(
        tensors,
        [
            (r"patch_embed\.proj\.", "stem.conv."),
            (r"pos_embed$", "stem.pos_embed", _as_grid),
            (r"cls_token$", f"blocks.{gated}.cls_token"),
            (r"head\.(weight|bias)$", r"head.fc.\1"),
            (r"norm\.", "head.norm."),
        ],
    )
