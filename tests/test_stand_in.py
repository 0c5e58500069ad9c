import sys

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from mmcv import ops
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from support import assert_same_function, python, run


@pytest.mark.parametrize(
    "imports",
    [
        "import mmvit_ext, mmdet.apis, mmseg.apis, mmpretrain.apis",
        "import torch, mmengine, mmcv, mmdet, mmvit_ext, mmdet.apis",
        "from mmseg.registry import MODELS; from mmengine import MODELS as ROOT;"
        "ROOT.build(dict(type='mmvit_ext.DAT', arch='nano')); import mmseg.apis",
    ],
)
def test_import_orders(imports):
    python(f"{imports}; from importlib.util import find_spec; assert find_spec('mmcv._ext')")


def test_importing_the_package_loads_no_torch_and_no_host():
    python(
        "import sys, mmvit_ext; mmvit_ext.list_backbones();"
        "assert not {'torch', 'numpy', 'mmcv', 'mmengine'} & set(sys.modules)"
    )


def test_a_compiled_module_is_left_alone(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv" / "__init__.py").touch()
    (tmp_path / "mmcv" / "_ext.py").write_text("nms = 'compiled'")
    assert python("import mmvit_ext, mmcv._ext as e; print(e.nms)").strip() == "compiled"


def test_the_stand_in_is_still_needed():
    assert "mmcv._ext" in run(sys.executable, "-c", "import mmcv.ops", status=1)


def test_an_uncovered_operator_is_named():
    with pytest.raises(NotImplementedError, match="box_iou_rotated"):
        ops.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))
    with pytest.raises(NotImplementedError, match="max"):
        ops.RoIAlign(2, pool_mode="max")(torch.ones(1, 1, 4, 4), torch.zeros(1, 5))


@pytest.mark.parametrize(("offset", "kept"), [(0, [1, 0, 2]), (1, [1, 2])])
def test_nms(offset, kept):
    # The first two overlap by 1/3, or by 1/2 where boxes include their last pixel.
    boxes = torch.tensor([[0.0, 0, 2, 9], [1, 0, 3, 9], [20, 20, 30, 30]])
    assert ops.nms(boxes, torch.tensor([0.5, 0.9, 0.1]), 0.4, offset)[1].tolist() == kept


@given(ratio=st.integers(0, 2), aligned=st.booleans(), count=st.integers(0, 5))
def test_roi_align(ratio, aligned, count):
    corner = torch.rand(count, 2).double() * 20
    rois = torch.cat(
        [torch.arange(count)[:, None] % 2, corner, corner + 9 * torch.rand(count, 2)], 1
    )
    assert_same_function(
        lambda x: ops.RoIAlign((3, 2), 0.5, ratio, aligned=aligned)(x, rois),
        lambda x: torchvision.ops.roi_align(x, rois, (3, 2), 0.5, ratio, aligned),
        [torch.randn(2, 3, 12, 14).double()],
    )


@given(gamma=st.sampled_from([0.5, 1.5, 2.0]), alpha=st.floats(0.1, 0.9), spread=st.integers(1, 6))
def test_the_focal_loss_that_cuda_runs_call(gamma, alpha, spread):
    target = torch.randint(5, (30,))  # 4 is background
    assert_same_function(
        lambda x: ops.sigmoid_focal_loss(x, target, gamma, alpha, None, "none"),
        lambda x: py_sigmoid_focal_loss(x, F.one_hot(target, 5)[:, :4], None, gamma, alpha, "none"),
        [spread * torch.randn(30, 4).double()],
    )
