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


def assert_sensitive_steps_in_float32(name, trace):
    """DAT's coordinates, ConViT's positional scores and ViG's distances."""
    steps = {"dat": ["grid_sampler", "floor"], "convit": ["_softmax"], "vig": ["topk"]}
    for step in (step for family in steps if family in name for step in steps[family]):
        assert trace.dtypes(step) == {torch.float32}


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


@pytest.mark.parametrize("shape", [(1, 3, 70, 90), (2, 3, 70, 90), (1, 3, 130, 20)])
def test_gradients_match_finite_differences_in_training(name, shape):
    """Batches and sides of 1 make memory layouts ambiguous, which has misled torch's kernels."""
    net, images = create_backbone(name).double(), torch.randn(shape).double().requires_grad_()
    direction, step = torch.randn_like(images), 1e-8
    (grad,) = torch.autograd.grad(loss(net(images)), images)
    change = loss(net(images + step * direction)) - loss(net(images - step * direction))
    assert (grad * direction).sum().item() == pytest.approx(change.item() / (2 * step), rel=1e-3)


def test_a_single_pixel_trains(name):
    net = create_backbone(name)
    loss(net(torch.randn(1, 3, 1, 1))).backward()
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
        total = loss(net(images))
        total.backward(retain_graph=True)
        total.backward()
    torch.testing.assert_close(plain.state_dict(), recomputed.state_dict())
    torch.testing.assert_close(*([p.grad for p in n.parameters()] for n in (plain, recomputed)))


def test_checkpointing_changes_nothing_where_activations_are_recomputed_too(name):
    plain, nested = create_backbone(name), create_backbone(name, with_cp=True)
    nested.load_state_dict(plain.state_dict())
    images = torch.randn(2, 3, 224, 256)
    for net in (plain, nested):
        with torch.autocast("cpu", torch.bfloat16):
            outputs = net(images)
        loss(outputs).backward()
    torch.testing.assert_close(plain.state_dict(), nested.state_dict())
    torch.testing.assert_close(*([p.grad for p in n.parameters()] for n in (plain, nested)))


def test_drop_path_acts_in_training_alone(name):
    net, images = (
        create_backbone(name, drop_path_rate=0.5, norm_eval=True),
        torch.randn(8, 3, 32, 32),
    )
    assert not torch.equal(net(images)[-1], net(images)[-1])
    assert torch.equal(net.eval()(images)[-1], net(images)[-1])


def test_norm_eval_fixes_the_statistics_and_still_trains_the_gains(name):
    net = create_backbone(name, norm_eval=True).train()
    before = copy.deepcopy(dict(net.named_buffers()))
    loss(net(torch.randn(2, 3, 64, 64))).backward()
    torch.testing.assert_close(dict(net.named_buffers()), before)
    assert not untrained(net)


def test_nothing_goes_stale(name):
    """After each way of changing weights, a used model equals a new one with the same state."""
    net, images = create_backbone(name).double().eval(), torch.randn(1, 3, 40, 70).double()

    def step():
        loss(net.train()(images.repeat(2, 1, 1, 1))).backward()
        torch.optim.SGD(net.parameters(), lr=1e-4).step()

    def swap_as_ema_does():
        for tensor in net.state_dict().values():
            tensor.data.copy_(tensor * 0.9)

    def load():
        net.load_state_dict(create_backbone(name).state_dict())

    for change in (step, load, swap_as_ema_does, lambda: net.float().double()):
        with torch.inference_mode():
            net.eval()(images)
        change()
        fresh = create_backbone(name).double().eval()
        fresh.load_state_dict(net.state_dict())
        torch.testing.assert_close(net.eval()(images), fresh(images), rtol=0, atol=0)


@pytest.mark.parametrize("channels", [1, 4, 6])
def test_rgb_weights_serve_other_channels(name, channels):
    rgb, grey = create_backbone(name).double().eval(), torch.randn(1, 1, 40, 40).double()
    torch.save(rgb.state_dict(), "rgb.pth")
    other = create_backbone(name, "rgb.pth", in_channels=channels).double().eval()
    outputs = other(grey.repeat(1, channels, 1, 1)), rgb(grey.repeat(1, 3, 1, 1))
    assert max(map(relative_error, *outputs)) < 1e-5


def test_a_classifier_and_a_backbone_take_each_others_weights(name):
    classifier = create_backbone(name, num_classes=7)
    (logits,) = classifier(torch.randn(2, 3, 40, 70))
    assert logits.shape == (2, 7)
    loss([logits]).backward()
    assert not untrained(classifier)
    torch.save(classifier.state_dict(), "seven.pth")
    images = torch.randn(1, 3, 33, 33)
    for options in ({}, {"num_classes": 3}):
        other = create_backbone(name, "seven.pth", **options).eval()
        torch.testing.assert_close(
            other.forward_stages(images), classifier.eval().forward_stages(images)
        )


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
    # With every candidate a neighbour, rounding cannot change ViG's graph.
    net = create_backbone(name, norm_eval=True, **({"k": 49} if "vig" in name else {}))
    images = torch.randn(2, 3, 65, 96)
    with torch.autocast("cpu", dtype), Trace() as trace:
        outputs = net(images)
    assert_sensitive_steps_in_float32(name, trace)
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
    assert dtype in trace.dtypes("mm") | trace.dtypes("convolution")
    assert_sensitive_steps_in_float32(name, trace)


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
