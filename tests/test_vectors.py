"""The authors' outputs, from a file in the released layout, on the default code path."""

import numpy as np
import pytest
import seeded
import torch
from support import VECTORS, relative_error, released_tensors

from mmvit_ext import create_backbone

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
F32, F64 = torch.float32, torch.float64
SIZES = ("tiny", "small", "base")
CASES = [  # vector, backbone, precision, tolerance
    *((f"{family}_{s}", f"{family}_{s}", F32, 2e-5) for family in ("dat", "datpp") for s in SIZES),
    *((f"datpp_tiny_{task}", "datpp_tiny", F32, 2e-5) for task in ("det", "det_odd", "seg")),
    *((f"maxvit_{s}_tf_224", f"maxvit_{s}", F32, 1e-5) for s in SIZES),
    *((f"maxvit_tiny_tf_{side}", f"maxvit_tiny_{side}", F32, 1e-5) for side in (384, 512)),
    ("maxvit_tiny_tf_224_224x448", "maxvit_tiny", F32, 1e-5),
    ("maxvit_tiny_tf_224", "maxvit_tiny", F64, 2e-7),
    ("torchvision_maxvit_t", "maxvit_tiny_torchvision", F32, 1e-5),
    ("torchvision_maxvit_t", "maxvit_tiny_torchvision", F64, 2e-7),
    *((f"convit_{s}", f"convit_{s}", F32, 1e-5) for s in SIZES),
    *((f"convit_{s}", f"convit_{s}", F64, 2e-7) for s in SIZES),
    ("pvig_ti", "pvig_tiny", F64, 1e-5),
    ("pvig_s", "pvig_small", F64, 1e-5),
    ("pvig_m", "pvig_medium", F64, 1e-5),
    ("pvig_b", "pvig_base", F64, 1e-5),
    ("pvig_s_mmpretrain", "pvig_small", F64, 2e-3),
    ("vig_ti", "vig_tiny", F64, 1e-5),
]


@pytest.fixture(autouse=True)
def _no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@torch.no_grad()
def errors(vector, name, dtype, device):
    stored = dict(np.load(VECTORS / f"{vector}.npz"))
    del stored["manifest"]
    images = torch.from_numpy(seeded.image(stored.pop("input_shape"))).to(device, dtype)
    torch.save({"model": released_tensors(vector)}, "released.pth")

    def build(**options):
        return create_backbone(name, "released.pth", **options).eval().to(device, dtype)

    net = build(num_classes=1000) if "logits" in stored else build()
    maps = net.forward_stages(images) if "logits" in stored else net(images)
    outputs = {f"stage{i}": x for i, x in enumerate(maps)}
    if name.startswith("convit"):
        maps = [*maps, build(out_blocks=[9] * 4).forward_stages(images)[0]]
        outputs = {
            f"block{i}": x.movedim(1, -1) for i, x in zip((2, 5, 8, 11, 9), maps, strict=True)
        }
    if "logits" in stored:
        (outputs["logits"],) = net(images)
    assert outputs.keys() == stored.keys()
    return {
        k: relative_error(seeded.digest(x.cpu().numpy()), stored[k]) for k, x in outputs.items()
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("vector", "name", "dtype", "tolerance"), CASES)
def test_vector(vector, name, dtype, tolerance, device):
    found = errors(vector, name, dtype, device)
    print(found)
    assert max(found.values()) <= tolerance


@pytest.mark.parametrize("device", DEVICES)
def test_pyramid_vig_in_float32(device):
    """Neighbours flip in float32, as they do in the reference itself."""
    for key, error in errors("pvig_ti", "pvig_tiny", F32, device).items():
        assert error <= (8e-3 if key in ("stage2", "stage3") else 1e-3), key


def test_every_vector_is_checked():
    assert {case[0] for case in CASES} == {path.stem for path in VECTORS.iterdir()}
    assert len(list(VECTORS.iterdir())) == 25


@pytest.mark.parametrize(
    ("name", "count"),
    {
        "dat_tiny": 28_319_138,
        "dat_small": 49_700_402,
        "dat_base": 87_881_632,
        "datpp_tiny": 23_962_876,
        "datpp_small": 53_127_366,
        "datpp_base": 93_690_640,
        "maxvit_tiny": 30_916_528,
        "maxvit_tiny_384": 30_977_008,
        "maxvit_tiny_512": 31_049_584,
        "maxvit_small": 68_927_956,
        "maxvit_small_384": 69_018_676,
        "maxvit_small_512": 69_127_540,
        "maxvit_base": 119_467_708,
        "maxvit_base_384": 119_653_468,
        "maxvit_base_512": 119_876_380,
        "maxvit_large": 211_785_560,
        "maxvit_large_384": 212_033_240,
        "maxvit_large_512": 212_330_456,
        "maxvit_xlarge": 474_951_952,
        "maxvit_xlarge_384": 475_323_472,
        "maxvit_xlarge_512": 475_769_296,
        "maxvit_tiny_torchvision": 30_919_624,
        "convit_tiny": 5_710_512,
        "convit_small": 27_777_322,
        "convit_base": 86_540_040,
        "pvig_tiny": 10_714_376,
        "pvig_small": 27_251_912,
        "pvig_medium": 49_525_832,
        "pvig_base": 92_980_328,
        "vig_tiny": 7_184_744,
        "vig_small": 22_747_752,
        "vig_base": 86_841_832,
    }.items(),
)
def test_parameter_count_with_the_head(name, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in create_backbone(name, num_classes=1000).parameters()) == count
