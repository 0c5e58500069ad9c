import plain
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from support import Trace, assert_same_function, saved_bytes
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmvit_ext.layers.neighbourhood_attention import NeighbourhoodAttention
from mmvit_ext.ops.neighbourhood import neighbourhood_attention


@given(
    batch=st.integers(1, 3),
    extra=st.tuples(st.integers(0, 16), st.integers(0, 16)),
    size=st.sampled_from([1, 3, 5, 7]),
    heads=st.integers(1, 3),
)
@example(batch=3, extra=(29, 37), size=7, heads=2)  # inner tiles, and several runs of them
def test_equals_the_plain_equation(batch, extra, size, heads):
    shape = (batch, size + extra[0], size + extra[1])
    inputs = [torch.randn(*shape, parts * heads * 4).double() for parts in (1, 2)]
    table = torch.randn(heads, 2 * size - 1, 2 * size - 1).double()
    assert_same_function(neighbourhood_attention, plain.neighbourhood_attention, [*inputs, table])


def test_a_small_map_attends_to_its_padding():
    layer, x = NeighbourhoodAttention(8, 2, 7), torch.randn(2, 3, 9, 8)
    torch.testing.assert_close(layer(x), layer(F.pad(x, (0, 0, 0, 0, 0, 4)))[:, :3])


def test_it_is_fused_and_saves_no_scores_or_copies_of_keys():
    layer, x = NeighbourhoodAttention(32, 1, 7), torch.randn(2, 112, 112, 32, requires_grad=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), Trace() as trace:
        layer(x).sum().backward()
    assert trace.dtypes("_scaled_dot_product_flash_attention")
    assert saved_bytes(lambda: layer(x)) < 5.6 * x.nbytes  # the input, q, k, v and the output
