import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from support import Trace, assert_same_function, relative_error, saved_bytes

from mmvit_ext.ops.activation import gelu
from mmvit_ext.ops.linear import mlp


@given(tokens=st.integers(1, 400), width=st.integers(1, 40))
@example(tokens=15001, width=40)  # several tiles
def test_mlp_equals_the_plain_equation(tokens, width):
    shapes = [(2, tokens, width), (4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    x, w1, b1, w2, b2 = (t.double() for t in inputs)
    actual, expected = mlp(*inputs), F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)
    assert relative_error(actual, expected) < 1e-5
    grads = [torch.autograd.grad(out.square().sum(), inputs) for out in (actual, expected)]
    assert max(map(relative_error, *grads)) < 1e-5


def test_the_tanh_gelu_equals_torchs():
    x = torch.cat([4 * torch.randn(300_001), torch.tensor([0, 1e4, -1e4, 1e9, -1e9])])
    assert_same_function(
        lambda x: gelu(x, "tanh"),
        lambda x: F.gelu(x.double(), approximate="tanh").float(),
        [x],
        5e-6,
    )


def test_the_activation_is_recomputed_and_the_product_is_not():
    shapes = [(4096, 64), (256, 64), (256,), (64, 256), (64,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert saved_bytes(lambda: mlp(*inputs)) < 5.1 * inputs[0].nbytes  # the input and one wide map
    out = mlp(*inputs)
    with Trace() as trace:
        out.sum().backward()
    assert [name for name, _ in trace.calls if name in ("gelu", "convolution", "addmm")] == ["gelu"]
