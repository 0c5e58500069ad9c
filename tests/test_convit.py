import plain
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Trace, assert_same_function

from mmvit_ext import create_backbone
from mmvit_ext.backbones.convit.blocks import GatedPositionalAttention
from mmvit_ext.ops.positional import positional_attention


@given(height=st.integers(1, 12), width=st.integers(1, 12), heads=st.sampled_from([1, 4, 9]))
def test_gpsa_equals_the_plain_equation(height, width, heads):
    layer = GatedPositionalAttention(4 * heads, heads).double()
    layer.gating_param.data.normal_()
    inputs = [torch.randn(2, height, width, 4 * heads).double(), *layer.parameters()]
    assert_same_function(
        lambda x, *_: layer(x), lambda x, *_: plain.gated_attention(layer, x), inputs
    )


def test_no_dense_map_exists():
    layer, x = GatedPositionalAttention(32, 4), torch.randn(1, 40, 60, 32, requires_grad=True)
    with Trace() as trace:
        layer(x).sum().backward()
    assert trace.largest <= 2 * x.numel()


def test_heads_start_as_a_convolution():
    attn = create_backbone("convit_small", locality_strength=30).blocks[0].attn
    assert torch.equal(attn.v.weight, torch.eye(432))
    v = torch.randn(1, 9, 8, 10, 2)
    out = positional_attention(v, attn.pos_proj.weight, attn.pos_proj.bias)
    for head in range(9):
        x, y = divmod(head, 3)
        torch.testing.assert_close(out[0, head, 1:-1, 1:-1], v[0, head, y : y + 6, x : x + 8])


def test_locality_strength_sharpens_and_the_gate_mixes():
    def start(**options):
        return create_backbone("convit_nano", **options).blocks[0].attn

    weak, strong = start(), start(locality_strength=3)
    torch.testing.assert_close(strong.pos_proj.weight, 3 * weak.pos_proj.weight)
    assert weak.pos_proj.weight[:, 2].tolist() == [-1] * 4
    assert weak.gating_param.tolist() == [1] * 4
    for gate, ignored in ((40, "qk"), (-40, "pos_proj")):
        attn, x = start(initial_gate=gate), torch.randn(1, 5, 6, 128)
        before = attn(x)
        getattr(attn, ignored).weight.data.normal_()
        torch.testing.assert_close(attn(x), before)


@pytest.mark.parametrize("count", [0, 2, 4])
def test_number_of_gpsa_blocks(count):
    net = create_backbone("convit_nano", gpsa_blocks=count, num_classes=5)
    assert [hasattr(block.attn, "gating_param") for block in net.blocks] == [
        i < count for i in range(4)
    ]
    net(torch.randn(2, 3, 40, 50))[0].sum().backward()
    assert all(p.grad is not None for p in net.parameters())


@pytest.mark.parametrize("name", ["convit_nano", "vig_nano"])
def test_which_blocks_feed_the_pyramid(name):
    default, chosen = (
        create_backbone(name).eval(),
        create_backbone(name, out_blocks=(0, 2, 2, 2)).eval(),
    )
    chosen.load_state_dict(default.state_dict())
    images = torch.randn(1, 3, 50, 70)
    maps = default.forward_stages(images)
    torch.testing.assert_close(chosen.forward_stages(images), [maps[i] for i in (0, 2, 2, 2)])
    sum(x[:, 0].sum() for x in chosen(images)).backward()
    assert all(p.grad is not None for p in chosen.parameters() if p.requires_grad)
    with pytest.raises(ValueError, match="out_blocks"):
        create_backbone(name, out_blocks=(3, 2, 1, 0))
