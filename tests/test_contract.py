"""What every backbone promises."""

import copy
import pickle
from importlib import import_module

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import Trace, fake_cuda, relative_error

import mmvit_ext
from mmvit_ext import create_backbone

NANOS = [name for name in mmvit_ext.list_backbones() if name.endswith("_nano")]
pytestmark = pytest.mark.parametrize("name", NANOS)


def loss(outputs):
    """Not the plain square, which a LayerNorm would make constant."""
    return sum(
        (x * torch.arange(x.numel(), device=x.device).view_as(x).sin()).sum() for x in outputs
    )


def untrained(net):
    return [key for key, p in net.named_parameters() if p.requires_grad and p.grad is None]


@settings(max_examples=8)
@given(height=st.integers(1, 100), width=st.integers(1, 100))
@example(height=1, width=1)
@example(height=33, width=47)
def test_any_size(name, height, width):
    net = create_backbone(name)
    outputs = net(torch.randn(2, 3, height, width))
    assert isinstance(outputs, tuple)
    assert net.out_strides == (4, 8, 16, 32)
    for x, channels, stride in zip(outputs, net.out_channels, net.out_strides, strict=True):
        assert x.shape == (2, channels, -(-height // stride), -(-width // stride))
        assert x.is_contiguous()
        assert x.isfinite().all()
    loss(outputs).backward()
    assert all(p.grad.isfinite().all() for p in net.parameters() if p.requires_grad)


def test_an_odd_detection_size(name):
    net = create_backbone(name)
    outputs = net(torch.randn(1, 3, 801, 1333))
    assert [x.shape[2:] for x in outputs] == [(201, 334), (101, 167), (51, 84), (26, 42)]
    assert all(x.isfinite().all() for x in outputs)
    loss(outputs).backward()
    assert all(p.grad.isfinite().all() for p in net.parameters() if p.requires_grad)


@torch.no_grad()
def test_an_image_is_independent_of_its_batch_and_of_earlier_calls(name):
    net, images = create_backbone(name).double().eval(), torch.randn(3, 3, 70, 90).double()
    together = net(images)
    net(torch.randn(1, 3, 40, 33).double())
    torch.testing.assert_close(net(images[1:2]), tuple(x[1:2] for x in together))


@pytest.mark.parametrize("with_cp", [False, True])
@pytest.mark.parametrize("frozen_stages", [-1, 0, 1])
@pytest.mark.parametrize("out_indices", [(0, 1, 2, 3), (1, 2, 3), (1,), (2, 0)])
def test_every_trainable_parameter_gets_a_gradient(name, out_indices, frozen_stages, with_cp):
    net = create_backbone(
        name, out_indices=out_indices, frozen_stages=frozen_stages, with_cp=with_cp
    )
    outputs = net(torch.randn(2, 3, 64, 96))
    assert tuple(x.shape[1] for x in outputs) == net.out_channels
    assert tuple(64 // x.shape[2] for x in outputs) == net.out_strides
    assert net.out_strides == tuple(4 * 2**i for i in out_indices)
    loss(outputs).backward()
    assert not untrained(net)


@pytest.mark.parametrize("frozen_stages", range(-1, 5))
def test_frozen_stages_do_not_change(name, frozen_stages):
    net = create_backbone(name, frozen_stages=frozen_stages, drop_path_rate=0.1)
    images = torch.randn(2, 3, 64, 64)
    before, stem = net.eval().forward_stages(images), copy.deepcopy(net.stem.state_dict())
    net.train()
    optimiser = torch.optim.AdamW(net.parameters(), lr=0.01)
    (loss(net(images.flip(0) * 2)) + torch.zeros(1, requires_grad=True)).backward()
    optimiser.step()
    same = list(map(torch.equal, before, net.eval().forward_stages(images)))
    assert same == [i < frozen_stages for i in range(4)]
    assert all(map(torch.equal, stem.values(), net.stem.state_dict().values())) == (
        frozen_stages >= 0
    )


def test_checkpointing_changes_nothing(name):
    plain = create_backbone(name, drop_path_rate=0.5).double()
    recomputed = create_backbone(name, drop_path_rate=0.5, with_cp=True).double()
    recomputed.load_state_dict(plain.state_dict())
    images = torch.randn(4, 3, 40, 72).double()
    for net in (plain, recomputed):
        torch.manual_seed(1)
        loss(net(images)).backward()
    torch.testing.assert_close(plain.state_dict(), recomputed.state_dict())
    torch.testing.assert_close(*([p.grad for p in n.parameters()] for n in (plain, recomputed)))


def test_drop_path_acts_in_training_alone(name):
    net, images = (
        create_backbone(name, drop_path_rate=0.5, norm_eval=True),
        torch.randn(8, 3, 32, 32),
    )
    assert not torch.equal(net(images)[-1], net(images)[-1])
    assert torch.equal(net.eval()(images)[-1], net(images)[-1])


def test_other_input_channels(name):
    net = create_backbone(name, in_channels=6)
    assert len(net(torch.randn(2, 6, 32, 32))) == 4
    with pytest.raises(ValueError, match=r"\[batch, 6, H, W\]"):
        net(torch.randn(2, 3, 32, 32))


def test_copies(name):
    net, images = create_backbone(name).eval(), torch.randn(1, 3, 33, 47)
    expected = net(images)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        torch.testing.assert_close(twin(images), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_on_the_cpu(name, dtype):
    net, images = create_backbone(name, norm_eval=True), torch.randn(2, 3, 65, 96)
    with torch.autocast("cpu", dtype), Trace() as trace:
        outputs = net(images)
    assert trace.dtypes("grid_sampler") <= {torch.float32}
    assert max(map(relative_error, outputs, net(images))) < 0.05
    (loss(outputs) / 1000).backward()
    assert all(p.grad.isfinite().all() for p in net.parameters() if p.requires_grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_on_fake_cuda(name, dtype):
    with fake_cuda(dtype):
        net = create_backbone(name, drop_path_rate=0.1)
        with Trace() as trace, torch.no_grad():
            outputs = net(torch.randn(2, 3, 65, 96))
    assert [x.device.type for x in outputs] == ["cuda"] * 4
    assert dtype in trace.dtypes("mm")
    if name.startswith("dat"):
        assert trace.dtypes("grid_sampler") == trace.dtypes("floor") == {torch.float32}


@pytest.mark.parametrize("host", ["mmdet", "mmseg", "mmpretrain"])
def test_each_host_builds_it(name, host):
    kind = type(create_backbone(name))
    registry = import_module(f"{host}.registry").MODELS
    with registry.switch_scope_and_registry(host):
        assert type(registry.build({"type": f"mmvit_ext.{kind.__name__}", "arch": "nano"})) is kind


@pytest.mark.parametrize(
    "options",
    [
        {"out_indices": (4,)},
        {"out_indices": ()},
        {"out_indices": (1, 1)},
        {"frozen_stages": 5},
        {"drop_path_rate": 1.0},
        {"in_channels": 0},
        {"pretrained": True},
    ],
)
def test_a_bad_argument_is_named(name, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be .* but got"):
        create_backbone(name, **options)


def test_a_misspelt_keyword_or_arch_fails(name):
    with pytest.raises(TypeError, match="out_indexes"):
        create_backbone(name, out_indexes=(3,))
    with pytest.raises(ValueError, match=r"one of .*tiny.* but got 'huge'"):
        type(create_backbone(name))(arch="huge")
