_base_ = "./_base_/upernet_ade20k.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="mmvit_ext.ConViT",
        arch="small",
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="mmvit://convit_small"),
    ),
    decode_head=dict(in_channels=[108, 216, 432, 432]),
    auxiliary_head=dict(in_channels=432),
)

no_decay = ["norm", "pos_embed", "cls_token"]
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}))
