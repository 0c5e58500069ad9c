_base_ = "../pvig/pvig_small_maskrcnn_3x_coco.py"

model = dict(
    backbone=dict(type="mmvit_ext.ViG", init_cfg=dict(checkpoint="mmvit://vig_small")),
    neck=dict(in_channels=[80, 160, 320, 320]),
)
