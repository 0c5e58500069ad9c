_base_ = "../datpp_retinanet_coco.py"

model = dict(backbone=dict(drop_path_rate=0.2))
train_cfg = dict(max_epochs=36)
param_scheduler = _base_.param_scheduler
param_scheduler[1].milestones = [27, 33]
