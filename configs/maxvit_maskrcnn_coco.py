_base_ = "./_base_/maskrcnn_coco.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="mmvit_ext.MaxViT",
        arch="tiny",
        norm_cfg=dict(type="SyncBN"),
        norm_eval=True,  # two images are too few for BatchNorm; see docs/recipes.md
        drop_path_rate=0.2,
        init_cfg=dict(type="Pretrained", checkpoint="mmvit://maxvit_tiny"),
    ),
    neck=dict(in_channels=[64, 128, 256, 512]),
)

batch_plan = dict(min_norm_batch=4)  # applies if the statistics are trained
no_decay = ["norm", "relative_position_bias_table"]
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}))
