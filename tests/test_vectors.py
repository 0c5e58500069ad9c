"""The authors' outputs, from a file in the authors' layout, on the default code path."""

import numpy as np
import pytest
import seeded
import torch
import torch.nn.functional as F
from support import VECTORS, relative_error, released_tensors

import mmvit_ext

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["dat_tiny", "dat_small", "dat_base"])
def test_dat(name, device):
    vector, tensors = np.load(VECTORS / f"{name}.npz"), released_tensors(name)
    torch.save({"model": tensors}, "released.pth")
    net = mmvit_ext.create_backbone(name, "released.pth").eval().to(device)
    with torch.no_grad():
        stages = net.forward_stages(
            torch.from_numpy(seeded.image(vector["input_shape"])).to(device)
        )
    outputs = {f"stage{i}": x.cpu() for i, x in enumerate(stages)}
    norm = tensors["cls_norm.norm.weight"], tensors["cls_norm.norm.bias"]
    pooled = F.layer_norm(outputs["stage3"].movedim(1, -1), norm[0].shape, *norm).mean((1, 2))
    outputs["logits"] = F.linear(pooled, tensors["cls_head.weight"], tensors["cls_head.bias"])
    for key, output in outputs.items():
        assert relative_error(seeded.digest(output.numpy()), vector[key]) <= 2e-5, key
