# The authors' recipe, and the config of their released tiny checkpoint.
_base_ = "./_base_/upernet_ade20k.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="mmvit_ext.DATPlusPlus",
        arch="tiny",
        drop_path_rate=0.3,
        init_cfg=dict(type="Pretrained", checkpoint="mmvit://datpp_tiny"),
    ),
    decode_head=dict(in_channels=[64, 128, 256, 512]),
    auxiliary_head=dict(in_channels=256),
)

no_decay = ["norm", "rpe_table"]
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}))
