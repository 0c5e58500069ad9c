"""The options of DAT and DAT++."""

import math

import pytest
import torch
from support import released_tensors

from mmvit_ext import create_backbone

pytestmark = pytest.mark.parametrize("name", ["dat_nano", "datpp_nano"])


def layer(name, **options):
    """Stage 2's deformable layer, with offsets large enough to reach their bound."""
    torch.manual_seed(0)
    attn = create_backbone(name, **options).stages[2].blocks[1].attn
    if attn.offset:
        attn.offset.proj.weight.data *= 100
    return attn


def test_attention_kinds(name):
    net = create_backbone(name, attention=["D", "NS", "L", "D"])
    kinds = [[type(block.attn).__name__ for block in stage.blocks] for stage in net.stages]
    assert [["Deformable" in kind for kind in stage] for stage in kinds][:3] == [
        [True] * 2,
        [False] * 2,
        [False] * 2,
    ]
    assert kinds[1] == ["NeighbourhoodAttention", "WindowAttention"]
    # Only a stage that deforms lets a corner of its map see the far one.
    for stage, far_reaching in ((0, True), (2, False)):
        x = out = torch.randn(1, 24, 24, 32 << stage, requires_grad=True)
        for block in net.stages[stage].blocks:
            out = block(out)
        (grad,) = torch.autograd.grad(out[0, 0, 0, 0], x)
        assert bool(grad[0, 16:, 16:].any()) == far_reaching
    with pytest.raises(ValueError, match="attention must be"):
        create_backbone(name, attention="LDL")


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_key_stride(name, stride):
    attn, x = layer(name, key_stride=stride), torch.randn(1, 10, 13, 128)
    assert attn.key_positions(x).shape[2:4] == (math.ceil(10 / stride), math.ceil(13 / stride))
    assert attn(x).shape == x.shape


@pytest.mark.parametrize("limit", [0.5, 4])
def test_offsets_are_bounded_by_their_range_and_can_be_turned_off(name, limit):
    q, options = torch.randn(2, 8, 8, 128), {"offset_range": limit, "key_stride": 1}
    grid = layer(name, offsets=False, **options).key_positions(q)
    spacing = float(grid[0, 0, 1, 0, 0] - grid[0, 0, 0, 0, 0])
    assert spacing == pytest.approx(2 / 8 if name == "dat_nano" else 2 / 7)
    assert torch.equal(grid, layer(name, offsets=False, **options).key_positions(-q))
    moved = (layer(name, **options).key_positions(q) - grid).abs().max().item()
    assert moved == pytest.approx(limit * spacing / 2, rel=1e-4)


def test_an_unbounded_range_clamps_keys_to_the_map(name):
    assert (
        layer(name, offset_range=math.inf).key_positions(torch.randn(1, 8, 8, 128)).abs().max() == 1
    )


def test_no_position_bias_equals_a_table_of_zeros(name):
    biased, bare, x = layer(name), layer(name, position_bias=False), torch.randn(2, 6, 9, 128)
    assert bare.load_state_dict(biased.state_dict(), strict=False).unexpected_keys == ["rpe_table"]
    assert not torch.allclose(biased(x), bare(x), atol=1e-5)
    biased.rpe_table.data.zero_()
    torch.testing.assert_close(biased(x), bare(x))


def test_released_weights_load_without_the_parts_that_are_off(name):
    tiny = name.replace("nano", "tiny")
    torch.save(released_tensors(tiny), "released.pth")
    net = create_backbone(tiny, "released.pth", offsets=False, position_bias=False)
    assert not any("offset" in key or "rpe_table" in key for key in net.state_dict())
