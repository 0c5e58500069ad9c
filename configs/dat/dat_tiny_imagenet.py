_base_ = "../_base_/imagenet.py"

model = dict(backbone=dict(type="mmvit_ext.DAT", arch="tiny", drop_path_rate=0.2))

test_pipeline = _base_.test_pipeline
test_pipeline[1] = dict(type="Resize", scale=(256, 256), backend="pillow", interpolation="bicubic")
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

no_decay = ["relative_position_bias_table", "rpe_table"]
optim_wrapper = dict(
    clip_grad=dict(max_norm=5.0),
    paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}),
)
