_base_ = "./datpp_tiny_cascade_3x_coco.py"

model = dict(
    backbone=dict(arch="base", drop_path_rate=0.8, init_cfg=dict(checkpoint="mmvit://datpp_base")),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)
train_dataloader = dict(batch_size=1)
