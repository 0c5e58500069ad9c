"""Per-token linear maps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .activation import gelu, recomputed
from .tiling import tile_elements

_LEAST_CONV_TOKENS = 128  # below this, repacking the weight costs more than oneDNN gains


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, run on x86 CPUs as a channels-last 1×1 convolution.

    That reaches oneDNN in place of MKL, which leaves AVX-512 unused on AMD processors.
    """
    tokens = x.numel() // x.shape[-1]
    on_x86 = x.device.type == "cpu" and torch.backends.mkl.is_available()
    if not on_x86 or x.dtype != torch.float32 or tokens < _LEAST_CONV_TOKENS:
        return F.linear(x, weight, bias)
    image = x.reshape(1, 1, tokens, -1).permute(0, 3, 1, 2)
    out = F.conv2d(image, weight[:, :, None, None], bias)
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def gelu_linear(x: Tensor, weight: Tensor, bias: Tensor, approximate: str = "none") -> Tensor:
    """GELU, then a linear map. The activated map is not kept for the backward pass."""
    return recomputed(lambda x: linear(gelu(x, approximate), weight, bias), x)


def mlp(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, approximate: str = "none"
) -> Tensor:
    """Linear, GELU, linear, a tile of tokens at a time so that the wide map stays in cache."""
    rows = max(1024, 2 * tile_elements(x) // w1.shape[0])
    tiles = [
        gelu_linear(linear(tile, w1, b1), w2, b2, approximate)
        for tile in x.flatten(0, -2).split(rows)
    ]
    return (tiles[0] if len(tiles) == 1 else torch.cat(tiles)).view(*x.shape[:-1], -1)
