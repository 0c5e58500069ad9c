_base_ = "./datpp_small_maskrcnn_1x_coco.py"

model = dict(backbone=dict(drop_path_rate=0.5))
train_cfg = dict(max_epochs=36)
param_scheduler = _base_.param_scheduler
param_scheduler[1].milestones = [27, 33]
