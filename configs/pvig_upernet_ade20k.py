_base_ = "./_base_/upernet_ade20k.py"

model = dict(
    data_preprocessor=dict(mean=[127.5] * 3, std=[127.5] * 3),
    backbone=dict(
        _delete_=True,
        type="mmvit_ext.PyramidViG",
        arch="small",
        norm_cfg=dict(type="SyncBN"),
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="mmvit://pvig_small"),
    ),
    decode_head=dict(in_channels=[80, 160, 400, 640]),
    auxiliary_head=dict(in_channels=400),
)

no_decay = ["norm", "pos_embed"]
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}))
