_base_ = "../_base_/imagenet.py"

model = dict(backbone=dict(type="mmvit_ext.ConViT", arch="small", drop_path_rate=0.1))

param_scheduler = _base_.param_scheduler
param_scheduler[0].end = param_scheduler[1].begin = 5

no_decay = ["pos_embed", "cls_token"]
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}))
