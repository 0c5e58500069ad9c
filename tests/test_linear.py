import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from support import relative_error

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
