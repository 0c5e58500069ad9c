"""The authors' key names to ours."""

from ...errors import WeightsError
from ...layers.window_attention import table_from_swin
from ...weights.loading import Rule, apply_rules
from ...weights.reading import Tensors

_BLOCK = r"(stages\.\d\.blocks\.\d+)"
RULES: list[Rule] = [
    (r".*\.(relative_position_index|attn_mask)$", None),
    (r"cls_norm\.", "head."),
    (r"cls_head\.", "head.fc."),
    (r"patch_proj\.0\.", "stem.conv."),
    (r"patch_proj\.1\.", "stem."),
    *((rf"down_projs\.{s}\.0\.", f"stages.{s + 1}.downsample.conv.") for s in range(3)),
    *((rf"down_projs\.{s}\.1\.", f"stages.{s + 1}.downsample.") for s in range(3)),
    *(
        (rf"(stages\.\d)\.layer_norms\.{n}\.norm\.", rf"\1.blocks.{n // 2}.norm{n % 2 + 1}.")
        for n in range(36)
    ),
    (r"(stages\.\d)\.mlps\.(\d+)\.chunk\.linear", r"\1.blocks.\2.mlp.fc"),
    (r"(stages\.\d)\.attns\.(\d+)\.(.*_bias_table)$", r"\1.blocks.\2.attn.\3", table_from_swin),
    (r"(stages\.\d)\.attns\.(\d+)\.", r"\1.blocks.\2.attn."),
    (rf"{_BLOCK}\.attn\.proj_out\.", r"\1.attn.proj."),
    (rf"{_BLOCK}\.attn\.proj_(qkv|q|k|v)\.", r"\1.attn.\2."),
    (rf"{_BLOCK}\.attn\.conv_offset\.0\.", r"\1.attn.offset.conv."),
    (rf"{_BLOCK}\.attn\.conv_offset\.1\.", r"\1.attn.offset."),
    (rf"{_BLOCK}\.attn\.conv_offset\.3\.", r"\1.attn.offset.proj."),
    (r"norms\.(\d)\.norm\.", r"out_norms.\1."),
]


def convert_dat(tensors: Tensors) -> Tensors:
    if any("local_perception_units" in key or ".lpu." in key for key in tensors):
        raise WeightsError(
            "it is a DAT++ file. The two generations share key names but not arithmetic, and "
            "mmvit_ext.DAT needs the CVPR 2022 weights. Use mmvit_ext.DATPlusPlus (datpp_*)."
        )
    return apply_rules(tensors, RULES)
