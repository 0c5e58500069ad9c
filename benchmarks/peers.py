"""The other implementations. Each builder returns a module that maps images to features."""

import timm
import torch


def timm_maxvit(height, width):
    if height % 224 or width % 224:
        return None
    return timm.create_model("maxvit_tiny_tf_224", num_classes=0).to(
        memory_format=torch.channels_last
    )


def timm_convit(height, width):
    return (
        timm.create_model("convit_tiny", img_size=height, num_classes=0)
        if height == width
        else None
    )


def mmpretrain_pvig(height, width):
    from mmpretrain.models import PyramidVig

    net = PyramidVig("small")
    net.pos_embed = torch.nn.Parameter(torch.zeros(1, 80, height // 4, width // 4))
    return net


def timm_swin(height, width):
    return timm.create_model(
        "swin_tiny_patch4_window7_224", img_size=(height, width), num_classes=0
    )


# For each of our backbones: the peer's label and builder. DAT's authors publish no package, so
# Swin-T stands here for scale; `--peers FILE` adds builders from a file outside the repository.
PEERS = {
    "maxvit_tiny": ("timm", timm_maxvit),
    "dat_tiny": ("Swin-T, for scale", timm_swin),
    "datpp_tiny": ("Swin-T, for scale", timm_swin),
    "convit_tiny": ("timm", timm_convit),
    "pvig_small": ("mmpretrain", mmpretrain_pvig),
}
