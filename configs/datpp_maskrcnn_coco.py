# The authors' recipe, and the config of their released tiny 1x checkpoint.
_base_ = ["./_base_/maskrcnn_coco.py", "./_base_/multiscale.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="mmvit_ext.DATPlusPlus",
        arch="tiny",
        drop_path_rate=0.0,
        init_cfg=dict(type="Pretrained", checkpoint="mmvit://datpp_tiny"),
    ),
    neck=dict(in_channels=[64, 128, 256, 512], add_extra_convs="on_input"),
)

train_dataloader = dict(dataset=dict(pipeline=_base_.multiscale_masks))
batch_plan = dict(global_batch=64)
auto_scale_lr = dict(base_batch_size=64)
param_scheduler = _base_.param_scheduler
param_scheduler[0].end = 500

no_decay = ["norm", "rpe_table"]
optim_wrapper = dict(
    optimizer=dict(lr=4e-4),
    paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}),
)
