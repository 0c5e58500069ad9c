"""A recipe is the same recipe at any number of processes."""

import pytest
import torch
import toy
from hypothesis import given, settings
from hypothesis import strategies as st
from support import mmvit
from toy import diaries, weights, write_config

from mmvit_ext.engine.plan import make_plan


@settings(max_examples=300)
@given(
    processes=st.integers(1, 64),
    device_batch=st.integers(1, 16),
    global_batch=st.integers(8, 256),
    norm=st.sampled_from([None, "local", "synchronised"]),
    least=st.integers(1, 8),
)
def test_any_plan(processes, device_batch, global_batch, norm, least):
    sharers = {None: None, "local": 1, "synchronised": processes}[norm]
    plan = make_plan(
        processes, device_batch, sharers, global_batch=global_batch, min_norm_batch=least
    )
    if sharers:
        assert plan.device_batch * sharers >= least
    else:
        assert plan.device_batch <= device_batch
    if global_batch % processes == 0 and (norm != "local" or global_batch >= least * processes):
        assert plan.global_batch == global_batch
    assert ("does not divide" in str(plan)) == (plan.global_batch != global_batch)
    assert ("raised" in str(plan)) == (plan.device_batch > device_batch)
    if plan.global_batch != global_batch:
        assert plan.device_batch <= max(device_batch, least)
    samples = plan.rescale({"max_iters": 160_000})["max_iters"] * plan.global_batch
    assert abs(samples - 160_000 * global_batch) <= plan.global_batch / 2


@pytest.mark.parametrize(
    ("processes", "batch", "steps"), [(1, 8, 2), (2, 4, 2), (8, 2, 1), (16, 1, 1)]
)
def test_upernets_plan(processes, batch, steps):
    plan = make_plan(processes, 2, processes, global_batch=16, min_norm_batch=8)
    assert (plan.device_batch, plan.accumulation) == (batch, steps)


def train(config, folder, **flags):
    toy.train(config, folder, **flags)
    return diaries(folder)[0]


@pytest.mark.parametrize("by_epoch", [True, False])
def test_accumulation_equals_one_large_batch(by_epoch):
    config = write_config(by_epoch)
    accumulated = train(config, "eight steps")
    whole = train(config, "one step", cfg_options={"train_dataloader.batch_size": 16})
    assert accumulated["updates"] == whole["updates"]
    assert [len(update["samples"]) for update in whole["updates"]] == [16] * (9 if by_epoch else 6)
    assert [v["update"] for v in accumulated["validations"]] == (
        [3, 6, 9] if by_epoch else [2, 4, 6]
    )
    torch.testing.assert_close(weights("eight steps"), weights("one step"))


def test_each_epoch_has_every_sample_in_a_new_order():
    samples = [
        i for update in train(write_config(True), "run")["updates"] for i in update["samples"]
    ]
    epochs = [tuple(samples[start : start + 40]) for start in (0, 48, 96)]
    assert all(sorted(epoch) == list(range(40)) for epoch in epochs)
    assert len(set(epochs)) == 3


def test_a_data_set_smaller_than_an_update_is_not_repeated():
    diary = train(write_config(True), "run", cfg_options={"train_dataloader.dataset.size": 4})
    assert [sorted(update["samples"]) for update in diary["updates"]] == [[0, 1, 2, 3]] * 3


def test_synchronised_batchnorm_on_two_cpu_ranks_equals_one_process():
    plan = {"global_batch": 16, "min_norm_batch": 8}
    config = write_config(
        False, model={"type": "ToyModel", "norm": "SyncBatchNorm"}, batch_plan=plan
    )
    train(config, "one")
    log = mmvit("train", config, "--work-dir", "two", "--nproc", 2)
    assert "2 processes x 4 images x 2 accumulated steps" in log
    torch.testing.assert_close(weights("two"), weights("one"))


def test_ranks_validate_the_saved_statistics():
    config = write_config(False, model={"type": "ToyModel", "norm": "BatchNorm2d"})
    mmvit("train", config, "--work-dir", "run", "--nproc", 2)
    first, second = (diary["validations"] for diary in diaries("run"))
    assert first == second
    assert first[-1]["buffers"][0] == weights("run")["net.1.running_mean"].tolist()


def test_a_config_without_a_plan_and_auto_scale_lr_are_left_alone():
    unplanned = train(write_config(False, batch_plan=None), "unplanned")["updates"]
    scaled = train(write_config(False), "scaled", auto_scale_lr=True)["updates"]
    assert [len(update["samples"]) for update in unplanned + scaled] == [2] * 12
    assert scaled[0]["rate"] == pytest.approx(unplanned[0]["rate"] / 8)
