"""The authors' key names to ours, for classifiers and for the dense models' backbones."""

from ...errors import WeightsError
from ...weights.loading import Rule, apply_rules
from ...weights.reading import Tensors
from ..dat.convert import RULES as DAT_RULES

_RULES: list[Rule] = [
    *DAT_RULES,
    (r"patch_proj\.3\.", "stem.conv2."),
    (r"patch_proj\.4\.norm\.", "stem.norm2."),
    (r"(stages\.\d)\.local_perception_units\.(\d+)\.", r"\1.blocks.\2.lpu."),
    (r"(stages\.\d)\.mlps\.(\d+)\.linear(\d)\.0\.", r"\1.blocks.\2.mlp.fc\3."),
    (r"(stages\.\d)\.mlps\.(\d+)\.dwc\.", r"\1.blocks.\2.mlp.conv."),
]


def convert_datpp(tensors: Tensors) -> Tensors:
    if any(".chunk.linear1." in key for key in tensors):
        raise WeightsError("it is a CVPR 2022 DAT file. Use mmvit_ext.DAT (dat_*).")
    return apply_rules(tensors, _RULES)
