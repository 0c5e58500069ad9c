_base_ = "../_base_/imagenet.py"

model = dict(backbone=dict(type="mmvit_ext.MaxViT", arch="tiny", drop_path_rate=0.2))

test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = 235  # a centre crop of 0.95
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

no_decay = ["relative_position_bias_table"]
optim_wrapper = dict(
    clip_grad=dict(max_norm=5.0),
    paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}),
)
