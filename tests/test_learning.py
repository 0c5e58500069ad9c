"""Checks of learning, not of accuracy. `make learn` runs them."""

import pytest
from mmengine import Config
from support import REAL_DATA, needs_real_data
from toy import train

from mmvit_ext.data.shapes import generate
from mmvit_ext.engine.configs import load_config, main_recipes
from mmvit_ext.tasks.demo import learn

pytestmark = pytest.mark.learn


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    generate(root)
    return root


@needs_real_data
def test_mask_rcnn_overfits_real_coco_images(miniature):
    """Real polygons and category ids, through the recipe's own resize and flip."""
    cfg, recipe = Config.fromfile(miniature("dat_maskrcnn_coco")), load_config("dat_maskrcnn_coco")
    root, annotations = REAL_DATA / "coco", "annotations/instances_train2017.json"
    for split in ("train", "val"):
        dataset = recipe[f"{split}_dataloader"].dataset
        dataset.update(data_root=str(root), ann_file=annotations, data_prefix={"img": "train2017/"})
        dataset.update(indices=4, filter_cfg=None)
        next(step for step in dataset.pipeline if step.type == "Resize").scale = (384, 288)
        cfg[f"{split}_dataloader"].dataset = dataset
    cfg.val_evaluator.ann_file = str(root / annotations)
    cfg.model.roi_head.bbox_head.num_classes = cfg.model.roi_head.mask_head.num_classes = 80
    cfg.model.train_cfg.rcnn.sampler.num, cfg.model.test_cfg.rcnn.max_per_img = 64, 100
    cfg.model.rpn_head.anchor_generator.scales = [2, 4]  # the smallest object is 7 px across
    for proposals in (cfg.model.train_cfg.rpn_proposal, cfg.model.test_cfg.rpn):
        proposals.update(nms_pre=300, max_per_img=400)  # the miniature's 60 miss some of 23 objects
    cfg.model.train_cfg.rpn.sampler.num = 256
    cfg.train_dataloader.batch_size = cfg.batch_plan.global_batch = 2
    cfg.train_cfg.max_epochs = cfg.train_cfg.val_interval = 500
    cfg.default_hooks.checkpoint.interval, cfg.param_scheduler[1].milestones = 500, [420]
    cfg.log_level = "ERROR"
    cfg.dump("overfit.py")
    hub = train("overfit.py").message_hub
    scores = [hub.get_scalar(f"val/coco/{kind}_mAP_50").current() for kind in ("bbox", "segm")]
    print("overfitted box and mask AP50:", scores)
    assert min(scores) >= 0.9


@pytest.mark.parametrize("recipe", main_recipes())
def test_learns_the_shapes(recipe, data, tmp_path):
    metrics = learn(recipe, data, tmp_path).metrics
    scores = {k: v for k, v in metrics.items() if k.endswith("mAP_50")} or {
        "mIoU": metrics["mIoU"] / 100
    }
    print(recipe, {key: round(score, 2) for key, score in scores.items()})
    assert min(scores.values()) >= 0.5
