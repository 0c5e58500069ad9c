_base_ = "../datpp_upernet_ade20k.py"

model = dict(
    backbone=dict(arch="base", drop_path_rate=0.7, init_cfg=dict(checkpoint="mmvit://datpp_base")),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
    auxiliary_head=dict(in_channels=512),
)
