"""Copies and files keep their devices inside a simulation, and load on the CPU outside one."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn

from dp_patch.testing import simulated_devices


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v)), lambda v: torch.load(saved(v), weights_only=False)],
)
@simulated_devices(2)
def test_a_copy_keeps_every_device(duplicate):
    net = nn.BatchNorm1d(2).cuda(1)
    net.extras = [torch.ones(2), torch.ones(2).cuda(), torch.ones(2).cuda().to_sparse()]
    twin = duplicate(net)
    assert {tensor.get_device() for tensor in twin.state_dict().values()} == {1}
    assert [tensor.get_device() for tensor in twin.extras] == [-1, 0, 0]
    twin.running_var.zero_()
    assert net.running_var.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("map_location", "expected"),
    [
        ("cpu", [-1, -1]),
        (torch.device("cuda:0"), [0, 0]),
        ({"cuda:1": "cuda:0"}, [-1, 0]),
        (lambda storage, location: storage, [-1, -1]),
        (lambda storage, location: storage.cuda(0), [0, 0]),
    ],
)
@simulated_devices(2)
def test_map_location_applies(map_location, expected):
    loaded = torch.load(saved([torch.ones(2), torch.ones(2, device=1)]), map_location, weights_only=True)
    assert [tensor.get_device() for tensor in loaded] == expected
    assert [tensor.tolist() for tensor in loaded] == [[1, 1], [1, 1]]


def test_a_file_loads_without_the_simulator():
    with simulated_devices(2):
        file = saved(nn.BatchNorm1d(2).cuda(1).state_dict())
    assert b"dp_patch" not in file.getvalue()
    weight = torch.load(file, weights_only=True)["weight"]
    assert (weight.device.type, weight.tolist()) == ("cpu", [1, 1])


def test_a_tensor_keeps_its_device_when_a_cycle_that_held_its_storage_is_collected(simulation):
    tensor = torch.ones(4, device="cuda:1")
    for _ in range(2):
        cycle = [tensor.untyped_storage()]
        cycle.append(cycle)
        del cycle
        gc.collect()
    assert tensor.device == torch.device("cuda:1") and torch.cuda.memory_allocated(1) == 16
    del tensor
    assert torch.cuda.memory_allocated(1) == 0


def test_a_tensor_that_dies_in_a_cycle_with_its_storage_is_freed(simulation):
    tensor = torch.ones(4, device="cuda:1")
    cycle = [tensor, tensor.untyped_storage()]
    cycle.append(cycle)
    del cycle, tensor
    gc.collect()
    assert torch.cuda.memory_allocated(1) == 0
