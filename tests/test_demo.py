from pathlib import Path

from support import mmvit, result

from mmvit_ext.cli.main import main


def test_the_demo_learns():
    output = mmvit("demo", "--work-dir", "my demo")
    detector, segmentor = (
        result(f"my demo/{name}")["metrics"] for name in ("dat_maskrcnn_coco", "dat_upernet_ade20k")
    )
    assert min(detector["coco/bbox_mAP_50"], detector["coco/segm_mAP_50"]) >= 0.5
    assert segmentor["mIoU"] >= 50
    assert f"mask AP {detector['coco/segm_mAP']:.3f}" in output
    assert len(list(Path("my demo").glob("*/pictures/*.png"))) == 12


def test_the_demo_keeps_a_users_folder():
    Path("data").mkdir()
    Path("data/mine").touch()
    assert main(["demo", "--work-dir", "."]) == 1
    assert Path("data/mine").exists()


def test_the_splits_share_no_picture(shapes):
    pictures = [path.read_bytes() for path in shapes.glob("coco/*2017/*.jpg")]
    assert len(set(pictures)) == 21
