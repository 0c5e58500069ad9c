"""Time each backbone beside its peer on the CPU, in float32, and save the ratios. Linux only.

Each measurement has a fresh process. Time is the best of several runs, and memory is the peak
resident size above the built model.
"""

import argparse
import json
import re
import runpy
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import torch
from peers import PEERS
from torch.utils._pytree import tree_leaves

import mmvit_ext

LEAST_RUNS, LEAST_SECONDS = 3, 2


def peers(extra):
    return PEERS | (runpy.run_path(extra)["PEERS"] if extra else {})


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name, ours, shape, training, extra):
    """Seconds and megabytes, or None where the peer does not take the size."""
    torch.manual_seed(0)
    net = mmvit_ext.create_backbone(name) if ours else peers(extra)[name][1](*shape[1:])
    if net is None:
        return None
    images = torch.randn(shape[0], 3, *shape[1:])
    net.train(training)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    built, times = megabytes("VmRSS"), []
    while len(times) < LEAST_RUNS or sum(times) < LEAST_SECONDS:
        start = time.perf_counter()
        with torch.set_grad_enabled(training):
            loss = sum(x.square().mean() for x in tree_leaves(net(images)))
        if training:
            loss.backward()
            net.zero_grad()
        times.append(time.perf_counter() - start)
    return {"seconds": min(times), "megabytes": megabytes("VmHWM") - built}


def isolated(*arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbones", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--shapes", nargs="+", default=["1x896x896", "1x448x896", "1x224x224"])
    parser.add_argument("--peers", metavar="FILE", help="a Python file with more PEERS")
    parser.add_argument("--output", type=Path, default=Path("work_dirs/bench.json"))
    flags = parser.parse_args()
    print(
        "| Backbone | Peer | Input | Pass | Ours | Peer's | Speed | Memory |\n" + "|---" * 8 + "|"
    )
    rows = []
    for size, name, training in product(flags.shapes, flags.backbones, (False, True)):
        shape, label = tuple(map(int, size.split("x"))), peers(flags.peers)[name][0]
        if (peer := isolated(name, False, shape, training, flags.peers)) is None:
            continue
        ours = isolated(name, True, shape, training, None)
        rows.append(
            {"backbone": name, "shape": shape, "training": training, "ours": ours, label: peer}
        )
        costs = (f"{side['seconds']:.3g} s, {side['megabytes']:.0f} MB" for side in (ours, peer))
        ratios = (
            f"{peer['seconds'] / ours['seconds']:.1f}×",
            f"{ours['megabytes'] / peer['megabytes']:.2f}",
        )
        cells = (name, label, size, "training" if training else "inference", *costs, *ratios)
        print(f"| {' | '.join(cells)} |", flush=True)
    flags.output.parent.mkdir(parents=True, exist_ok=True)
    flags.output.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
