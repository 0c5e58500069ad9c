"""Runs a function in forked gloo ranks, which spares each the seconds of importing torch.

python ranks.py PROCESSES FUNCTION [ARGUMENT...]
"""

import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import toy

import mmvit_ext
from mmvit_ext.engine.launch import free_port


def train(config, folder):
    toy.train(config, folder, {"experiment_name": "run", "log_level": "ERROR"}, launcher="pytorch")
    names = [task.read_text() for task in Path("/proc/self/task").glob("*/comm")]
    assert not [name for name in names if "gloo" in name], "these could abort the exit"


def every_backbone_under_ddp():
    """A parameter with no gradient makes the second step fail."""
    dist.init_process_group("gloo")
    nanos = [name for name in mmvit_ext.list_backbones() if name.endswith("_nano")]
    choices = [(0, 1, 2, 3), (1, 2, 3), (2,), (0,)], [-1, 0, 2], [False, True]
    for name, levels, frozen, with_cp in itertools.product(nanos, *choices):
        net = mmvit_ext.create_backbone(
            name, out_indices=levels, frozen_stages=frozen, with_cp=with_cp, drop_path_rate=0.2
        )
        if trainable := [p for p in net.parameters() if p.requires_grad]:
            wrapped = torch.nn.parallel.DistributedDataParallel(net)
            torch.manual_seed(dist.get_rank())
            for _ in range(2):
                sum(x[:, 0].sum() for x in wrapped(torch.randn(2, 3, 33, 40))).backward()
            mine = torch.stack([p.grad.sum() for p in trainable])
            first = mine.clone()
            dist.broadcast(first, 0)
            assert torch.equal(mine, first), (name, levels, frozen, with_cp)
    dist.destroy_process_group()


def rank(index, processes, port, function, arguments):
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(processes))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    torch.set_num_threads(1)
    globals()[function](*arguments)


if __name__ == "__main__":
    import torch._dynamo  # the optimisers import it

    count, port = int(sys.argv[1]), free_port()
    torch.multiprocessing.start_processes(
        rank, (count, port, sys.argv[2], sys.argv[3:]), count, start_method="fork"
    )
