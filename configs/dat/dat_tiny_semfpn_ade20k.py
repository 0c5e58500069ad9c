_base_ = "../_base_/semfpn_ade20k.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="mmvit_ext.DAT",
        arch="tiny",
        drop_path_rate=0.3,
        init_cfg=dict(type="Pretrained", checkpoint="mmvit://dat_tiny"),
    ),
    neck=dict(in_channels=[96, 192, 384, 768]),
)

no_decay = ["norm", "relative_position_bias_table", "rpe_table"]
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}))
