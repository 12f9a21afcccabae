"""Under `--sanitize`: the sanitizer finds real races on every device, and no others."""

import pytest
import torch
from torch import nn
from training import in_both_modes, plain_steps

import dp_patch
from dp_patch._transport import streams

pytestmark = [
    pytest.mark.skipif("not config.getoption('--sanitize')", reason="needs --sanitize"),
    pytest.mark.devices(3),
]


@pytest.mark.parametrize("waits", [True, False])
def test_a_kernel_on_a_device_that_is_not_current_is_on_that_devices_stream(devices, races, waits):
    tensor = torch.ones(4, device=devices[-1])
    side = torch.cuda.Stream(devices[-1])
    if waits:
        side.wait_stream(torch.cuda.current_stream(devices[-1]))
    with torch.cuda.stream(side), torch.cuda.device(devices[0]):
        tensor.add_(1)
    assert len(races) == (0 if waits else 1)
    races.clear()


def test_a_copy_between_devices_is_in_order_with_both_of_their_streams(devices, races):
    with torch.cuda.stream(torch.cuda.Stream(devices[0])), torch.cuda.stream(torch.cuda.Stream(devices[1])):
        tensor = torch.ones(4, device=devices[0])
        copy = tensor.to(devices[1], copy=True)
        tensor.add_(1)
        copy.add_(1)
    assert not races


@in_both_modes
def test_a_wait_that_is_taken_out_of_the_transport_is_missed(devices, small_buckets, races, monkeypatch, mode):
    monkeypatch.setattr(streams.Loan, "note_use", lambda loan, side: None)
    with dp_patch.enabled(mode=mode):
        plain_steps(lambda net: nn.DataParallel(net, devices))
    for device in devices:
        torch.cuda.synchronize(device)
    assert races
    races.clear()
