_base_ = "../datpp_retinanet_coco.py"

model = dict(
    backbone=dict(
        arch="small", drop_path_rate=0.1, init_cfg=dict(checkpoint="mmvit://datpp_small")
    ),
    neck=dict(in_channels=[192, 384, 768]),
)
