import pytest
import torch
from mmengine import MODELS, DefaultScope

from mmvit_ext.engine.configs import load_config, recipes


@pytest.mark.parametrize("name", recipes())
def test_builds_and_each_weight_decay_pattern_matches(name):
    cfg = load_config(name)
    assert cfg.runner_type == "mmvit_ext.Runner"
    assert "mmvit_ext" in cfg.custom_imports.imports
    assert cfg.batch_plan.global_batch
    assert not cfg.get("find_unused_parameters")
    with DefaultScope.overwrite_default_scope(cfg.default_scope), torch.device("meta"):
        model = MODELS.build(cfg.model)
    keys = [key for key, _ in model.named_parameters()]
    for pattern in cfg.optim_wrapper.paramwise_cfg.custom_keys:
        assert any(pattern in key for key in keys), pattern
    reader = cfg.model.get("neck") or cfg.model.decode_head
    assert tuple(reader.in_channels) == model.backbone.out_channels
    if "nano" not in name:
        assert model.backbone.pretrained_source == f"mmvit://{model.backbone.name}"
