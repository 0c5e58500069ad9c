_base_ = "../dat/dat_tiny_imagenet.py"

model = dict(backbone=dict(type="mmvit_ext.DATPlusPlus"))
no_decay = ["rpe_table"]
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys=dict(_delete_=True, rpe_table=dict(decay_mult=0)))
)
