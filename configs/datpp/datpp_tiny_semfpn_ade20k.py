_base_ = "../_base_/semfpn_ade20k.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="mmvit_ext.DATPlusPlus",
        arch="tiny",
        drop_path_rate=0.4,
        init_cfg=dict(type="Pretrained", checkpoint="mmvit://datpp_tiny"),
    ),
    neck=dict(in_channels=[64, 128, 256, 512]),
)

no_decay = ["norm", "rpe_table"]
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}))
