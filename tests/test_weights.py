import argparse
import dataclasses
import http.server
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from mmengine import ConfigDict
from mmengine.logging import HistoryBuffer
from support import released_tensors
from yacs.config import CfgNode

import mmvit_ext
from mmvit_ext import WeightsError, create_backbone
from mmvit_ext.weights.cache import cache_folder, local_file
from mmvit_ext.weights.catalogue import CATALOGUE

PAGE = b"<!DOCTYPE html>\n<html><body>Share page</body></html>"


@pytest.fixture(scope="module")
def tiny():
    return released_tensors("dat_tiny")


@pytest.fixture
def nano():
    return {key: torch.randn_like(t) for key, t in create_backbone("dat_nano").state_dict().items()}


def saved(contents, name="weights.pth", **options):
    torch.save(contents, name, **options)
    return name


def prefixed(prefix, tensors):
    return {prefix + key: t for key, t in tensors.items()}


def test_the_authors_file_with_its_yacs_config(tiny, monkeypatch):
    lines = []
    monkeypatch.setattr(
        "mmvit_ext.backbones.pretrained.print_log", lambda line, _: lines.append(line)
    )
    config = CfgNode({"MODEL": {"DAT": {"depths": [2, 2, 6, 2]}}})
    config.freeze()
    path = saved({"model": tiny, "config": config, "max_accuracy": 82.0, "epoch": 299})
    net = create_backbone("dat_tiny", Path(path))
    assert torch.equal(net.stem.conv.weight, tiny["patch_proj.0.weight"])
    assert len(lines) == 1
    assert f"205 of the {len(tiny)} tensors" in lines[0]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda t: t,
        lambda t: {"model": prefixed("module.", t), "args": argparse.Namespace(lr=1)},
        lambda t: {
            "state_dict": prefixed("backbone.", t) | {"neck.weight": torch.ones(1)},
            "meta": {"best": np.float64(1), "palette": np.ones(3), "cfg": ConfigDict(a={"b": 1})},
            "message_hub": {"log_scalars": {"loss": HistoryBuffer([1.0], [1])}},
        },
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_wrappers_and_harmless_metadata(nano, wrap, zipped):
    net = create_backbone("dat_nano", saved(wrap(nano), _use_new_zipfile_serialization=zipped))
    torch.testing.assert_close(dict(net.state_dict()), nano)


def test_safetensors(nano):
    safetensors.torch.save_file(nano, "é w.safetensors")
    torch.testing.assert_close(
        dict(create_backbone("dat_nano", "é w.safetensors").state_dict()), nano
    )


def test_init_cfg_loads_on_init_weights_alone(nano):
    init_cfg = {"type": "Pretrained", "checkpoint": "weights.pth", "prefix": "teacher"}
    net = mmvit_ext.DAT("nano", init_cfg=init_cfg, out_indices=(1, 2, 3))
    saved(prefixed("teacher.", nano))
    net.init_weights()
    assert all(torch.equal(t, nano[key]) for key, t in net.state_dict().items())


def test_a_pickle_cannot_run_code(nano):
    class Planted:
        def __reduce__(self):
            return os.mkdir, ("planted",)

    with pytest.raises(WeightsError, match=r"pickled \w+\.mkdir"):
        create_backbone("dat_nano", saved({"model": nano, "extra": Planted()}))
    assert not Path("planted").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (PAGE, "HTML page"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"just some text", "not a PyTorch or safetensors"),
    ],
)
def test_other_things_in_place_of_a_checkpoint(contents, message):
    Path("weights.pth").write_bytes(contents)
    with pytest.raises(WeightsError, match=f"weights.pth .*{message}"):
        create_backbone("dat_nano", "weights.pth")


@pytest.mark.parametrize("kept", [0.0001, 0.5, 0.999])
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_truncated_file(nano, save, kept):
    save(nano, "weights")
    os.truncate("weights", int(Path("weights").stat().st_size * kept))
    with pytest.raises(WeightsError, match="truncated"):
        create_backbone("dat_nano", "weights")


def test_each_kind_of_misfit_is_named(nano):
    key = "stages.2.blocks.1.attn.rpe_table"
    cases = {
        "missing from the file": {k: t for k, t in nano.items() if k != key},
        "of another shape": nano | {key: nano[key][:, 1:]},
        "holding NaN": nano | {key: nano[key] * torch.nan},
        "in the file but not the model": nano | {f"{key}2": nano[key]},
    }
    for kind, tensors in cases.items():
        with pytest.raises(WeightsError, match=f"{kind}: {key}"):
            create_backbone("dat_nano", saved(tensors))


def test_a_deeper_model_of_the_same_width_is_refused_and_named():
    with pytest.raises(WeightsError, match="fits arch='small'"):
        create_backbone("dat_tiny", saved(released_tensors("dat_small")))


@pytest.mark.parametrize(
    ("name", "vector", "message"),
    [
        ("maxvit_tiny", "torchvision_maxvit_t", "fits arch='tiny_torchvision'"),
        ("maxvit_tiny_torchvision", "maxvit_tiny_tf_224", "fits arch='tiny'"),
        ("maxvit_tiny", "maxvit_tiny_tf_384", "fits arch='tiny_384'"),
        ("convit_small", "convit_tiny", "fits arch='tiny'"),
        ("pvig_small", "pvig_ti", "fits arch='tiny'"),
        ("pvig_tiny", "vig_ti", "missing from the file"),
        ("datpp_tiny", "dat_tiny", "CVPR 2022 DAT file"),
    ],
)
def test_a_wrong_arch_or_flavour_is_refused(name, vector, message):
    with pytest.raises(WeightsError, match=message):
        create_backbone(name, saved(released_tensors(vector)))


def test_weights_bring_their_normalisation():
    with torch.device("meta"):
        half = [create_backbone("pvig_tiny"), create_backbone("maxvit_tiny_512")]
        half.append(mmvit_ext.MaxViT("base", pretrained="mmvit://maxvit_base.in21k"))
        assert {net.normalisation for net in half} == {((127.5,) * 3,) * 2}
        assert create_backbone("maxvit_base").normalisation.mean == (123.675, 116.28, 103.53)
    assert {name for name in mmvit_ext.list_backbones() if "nano" not in name} <= set(CATALOGUE)


def test_a_datpp_file_is_refused():
    with pytest.raises(WeightsError, match=r"DAT\+\+ file"):
        create_backbone("dat_tiny", saved({"model": released_tensors("datpp_tiny")}))


@pytest.mark.parametrize("contents", [{"epoch": 3}, [1, 2], {"conv1.weight": torch.ones(1)}])
def test_a_file_with_nothing_for_us(contents):
    with pytest.raises(WeightsError, match=r"weights\.pth"):
        create_backbone("dat_nano", saved(contents))


def test_a_missing_file_or_source():
    with pytest.raises(WeightsError, match=r"absent\.pth does not exist"):
        create_backbone("dat_nano", "absent.pth")
    with pytest.raises(ValueError, match="init_cfg=None asks for random weights"):
        mmvit_ext.DAT("nano", init_cfg={"type": "Pretrained", "checkpoint": None})


def test_dat_links_ask_for_the_file_and_are_labelled_unverified():
    for name in ("dat_tiny", "dat_small", "dat_base", "dat_base_384"):
        assert CATALOGUE[name].url == CATALOGUE[name].page + "?dl=1"
        assert not CATALOGUE[name].url_verified


@pytest.fixture
def server(monkeypatch, nano):
    """A share page on loopback, catalogued as dat_nano's weights."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests.append(self.path)
            body = site.body if self.path.endswith("?dl=1") else PAGE
            self.send_response(site.status)
            self.send_header("Content-Length", str(len(body) + site.withheld))
            self.end_headers()
            self.wfile.write(body)

    site = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    site.requests, site.status, site.withheld = [], 200, 0
    site.body, site.page = (
        Path(saved(nano)).read_bytes(),
        f"http://127.0.0.1:{site.server_port}/f/1/",
    )
    entry = dataclasses.replace(CATALOGUE["dat_tiny"], url=f"{site.page}?dl=1", page=site.page)
    monkeypatch.setitem(CATALOGUE, "dat_nano", entry)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
    yield site
    site.shutdown()
    site.server_close()


def test_many_ranks_download_once(server, nano, capsys):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(local_file, ["mmvit://dat_nano"] * 4))) == 1
    torch.testing.assert_close(dict(create_backbone("dat_nano", True).state_dict()), nano)
    assert server.requests == ["/f/1/?dl=1"]
    assert "100%" in capsys.readouterr().err


def test_a_url(server, nano):
    net = create_backbone("dat_nano", f"{server.page}?dl=1")
    torch.testing.assert_close(dict(net.state_dict()), nano)


@pytest.mark.parametrize("fault", [{"status": 404}, {"body": PAGE}, {"withheld": 9}])
def test_a_failed_download_gives_the_way_out_and_is_not_cached(server, fault):
    healthy = {key: getattr(server, key) for key in fault}
    vars(server).update(fault)
    with pytest.raises(WeightsError, match=f"from {re.escape(server.page)} .*--pretrained"):
        create_backbone("dat_nano", True)
    assert not [file for file in cache_folder().iterdir() if file.suffix != ".lock"]
    vars(server).update(healthy)
    create_backbone("dat_nano", True)
