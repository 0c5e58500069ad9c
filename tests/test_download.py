import functools
import hashlib
import http.server
import shutil
import threading
import zipfile
from pathlib import Path, PurePosixPath

import pytest

from mmvit_ext.cli.main import main
from mmvit_ext.data import download
from mmvit_ext.data.layout import check_layout
from mmvit_ext.engine.configs import load_config


@pytest.fixture
def site(shapes, monkeypatch):
    """Both data sets' archives, made from the generated data and served on loopback."""
    folder = Path("site").absolute()
    shutil.copytree(shapes / "coco", folder)
    shutil.copytree(shapes / "ade", folder / "ADEChallengeData2016")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)

    def serve(archive):
        name = PurePosixPath(archive.url)
        file = Path(
            shutil.make_archive(
                folder / name.stem, "zip", folder, archive.parts[0].partition("/")[0]
            )
        )
        checksum = f"md5:{hashlib.md5(file.read_bytes()).hexdigest()}"
        return archive._replace(
            url=f"http://127.0.0.1:{server.server_port}/{name.name}", checksum=checksum
        )

    local = {
        n: d._replace(archives=tuple(map(serve, d.archives))) for n, d in download.DATA_SETS.items()
    }
    monkeypatch.setattr(download, "DATA_SETS", local)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield folder
    server.shutdown()
    server.server_close()


def folders():
    return sorted(path.name for path in Path("data/coco").iterdir() if path.is_dir())


@pytest.mark.parametrize(
    ("name", "recipe"), [("coco", "dat_maskrcnn_coco"), ("ade20k", "dat_upernet_ade20k")]
)
def test_the_data_lands_where_the_recipes_look(site, name, recipe, capsys):
    assert main(["download", name]) == 0
    check_layout(load_config(recipe), ["train", "val", "test"])
    assert "100%" in capsys.readouterr().err


def test_a_corrupt_archive_unpacks_nothing_and_a_second_run_reuses_the_rest(site, capsys):
    whole = (site / "train2017.zip").read_bytes()
    (site / "train2017.zip").write_bytes(whole[:-9])
    assert main(["download", "coco"]) == 1
    assert "train2017.zip" in capsys.readouterr().err
    assert folders() == []
    (site / "train2017.zip").write_bytes(whole)
    (site / "val2017.zip").unlink()
    assert main(["download", "coco"]) == 0
    assert folders() == ["annotations", "train2017", "val2017"]


def test_a_full_disk_leaves_no_half(site, monkeypatch, capsys):
    extract = zipfile.ZipFile.extract

    def fill_up(self, member, target):
        if "training_00009" in member.filename:
            raise OSError("No space left on device")
        return extract(self, member, target)

    monkeypatch.setattr(zipfile.ZipFile, "extract", fill_up)
    assert main(["download", "coco"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert folders() == []


def test_a_users_folder_is_kept(site):
    Path("data/coco/val2017").mkdir(parents=True)
    Path("data/coco/val2017/mine.jpg").touch()
    Path("data/coco/train2017").mkdir()
    Path("data/coco/annotations").mkdir()
    Path("data/coco/annotations/captions.json").touch()
    assert main(["download", "coco"]) == 0
    assert [path.name for path in Path("data/coco/val2017").iterdir()] == ["mine.jpg"]
    assert len(list(Path("data/coco/train2017").iterdir())) == 16
    assert len(list(Path("data/coco/annotations").iterdir())) == 3
