"""timm's and torchvision's key names to ours."""

import torch.nn.functional as F

from ...layers.window_attention import table_from_swin
from ...weights.loading import Rule, apply_rules
from ...weights.reading import Tensors

_BLOCK = r"(stages\.\d\.blocks\.\d+)\."
_LAYER = r"(stages\.\d\.blocks\.\d+\.(?:window|grid))\."
_MBCONV = {  # ours: timm's under `conv.`, and torchvision's under `MBconv.`
    "shortcut.proj": ("shortcut.expand", "proj.1"),
    "norm": ("pre_norm", "layers.pre_norm"),
    "expand.conv": ("conv1_1x1", "layers.conv_a.0"),
    "expand.norm": ("norm1", "layers.conv_a.1"),
    "depthwise.conv": ("conv2_kxk", "layers.conv_b.0"),
    "depthwise.norm": ("norm2", "layers.conv_b.1"),
    "se": ("se", "layers.squeeze_excitation"),
    "project": ("conv3_1x1", "layers.conv_c"),
}
_TORCHVISION_LAYER = {
    "attn_layer.0": "norm1",
    "attn_layer.1.to_qkv": "attn.qkv",
    "attn_layer.1.merge": "attn.proj",
    "mlp_layer.0": "norm2",
    "mlp_layer.1": "mlp.fc1",
    "mlp_layer.3": "mlp.fc2",
}
_RULES: list[Rule] = [
    (r".*\.relative_position_index$", None),
    (r"stem\.(conv1|0\.0)\.", "stem.first.conv."),
    (r"stem\.(norm1|0\.1)\.", "stem.first.norm."),
    (r"stem\.(conv2|1\.0)\.", "stem.second."),
    (r"blocks\.(\d)\.layers\.(\d+)\.layers\.", r"stages.\1.blocks.\2."),
    *(
        (rf"{_BLOCK}(conv\.{timm}|MBconv\.{torchvision})\.", rf"\1.mbconv.{ours}.")
        for ours, (timm, torchvision) in _MBCONV.items()
    ),
    (rf"{_BLOCK}(attn_block|window_attention)\.", r"\1.window."),
    (rf"{_BLOCK}(attn_grid|grid_attention)\.", r"\1.grid."),
    (rf"{_LAYER}attn\.rel_pos\.", r"\1.attn."),
    (rf"{_LAYER}attn_layer\.1\.(\w+_table)", r"\1.attn.\2", table_from_swin),
    *((rf"{_LAYER}{theirs}\.", rf"\1.{ours}.") for theirs, ours in _TORCHVISION_LAYER.items()),
    (r"classifier\.2\.", "head.norm."),
    (r"(head\.pre_logits\.fc|classifier\.3)\.", "head.hidden."),
    (r"classifier\.5\.", "head.fc."),
]


def convert_maxvit(tensors: Tensors, partition_size: int | None) -> Tensors:
    """Given a `partition_size`, tables are resized as the official code does."""
    converted = apply_rules(tensors, _RULES)
    for key, table in converted.items():
        if partition_size and key.endswith("_bias_table") and table.ndim == 3:
            side = 2 * partition_size - 1
            converted[key] = F.interpolate(table[None].float(), side, mode="bilinear")[0]
    return converted
