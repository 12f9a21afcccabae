"""Simulated tensors say where they are, move when asked, and refuse to mix."""

import numpy as np
import pytest
import torch
from torch import nn

from dp_patch.testing import simulated_devices

MIXED = "Expected all tensors to be on the same device"
CPU, FIRST, SECOND = torch.device("cpu"), torch.device("cuda:0"), torch.device("cuda:1")


@pytest.fixture(autouse=True)
def sim():
    with simulated_devices(2) as simulation:
        yield simulation


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3).cuda(1),
        lambda: torch.ones(3).cuda().to(1),
        lambda: torch.ones(3).to("cuda:1", torch.float64, False, True),
        lambda: torch.ones(3).to(device=torch.device(1), non_blocking=True),
        lambda: torch.ones(3).to(torch.ones(1, device=1)),
        lambda: torch.ones(3).type_as(torch.ones(1, device=1)),
        lambda: torch.arange(3, device="cuda:1"),
        lambda: torch.tensor([1, 2], device=SECOND),
        lambda: torch.as_tensor(torch.ones(3).cuda(), device=SECOND),
        lambda: torch.zeros_like(torch.ones(3).cuda(), device=SECOND),
        lambda: torch.ones(3, device=1).new_tensor([1.0]),
        lambda: torch.ones(3, device=1).new(2),
        lambda: torch.ones(3, device=1).half().view(torch.uint8)[1:].data,
        lambda: torch.ones(3, device=1).to_sparse(),
        lambda: torch.ones(3, device=1).sort().indices,
        lambda: torch.ones(3, device=1).resize_(100),
        lambda: torch.empty(0, device=1).set_(torch.ones(3, device=1).untyped_storage()),
        lambda: nn.functional.one_hot(torch.arange(3, device=1)),
        lambda: nn.Linear(2, 2).to(1).weight,
    ],
)
def test_a_tensor_reports_its_device(make, mode):
    with mode():
        tensor = make()
        assert (tensor.device, tensor.get_device(), tensor.is_cuda, tensor.is_cpu) == (SECOND, 1, True, False)
        assert tensor.cpu().device == CPU
        assert vars(tensor) == {}


def test_a_normal_tensor_can_be_reinterpreted_in_inference_mode():
    tensor = torch.ones(2, device=1)
    with torch.inference_mode():
        bits = tensor.view(torch.int32)
    assert (bits.device, bits.data_ptr()) == (SECOND, tensor.data_ptr())


def test_a_subclass_keeps_its_type_and_device():
    class Image(torch.Tensor):
        pass

    result = torch.ones(2).as_subclass(Image).cuda(1) + 1
    assert (type(result), result.device) == (Image, SECOND)


def test_the_current_device_is_the_default_index():
    with torch.cuda.device(1):
        assert torch.ones(1).cuda().device == torch.ones(1, device="cuda").device == SECOND
    assert torch.ones(1).cuda().device == FIRST


def test_a_default_device_applies_to_new_tensors():
    with torch.device("cuda:1"):
        assert nn.Linear(2, 2).weight.device == torch.tensor([1.0]).device == SECOND
        assert torch.ones(1, device="cpu").device == CPU


def test_the_meta_device_is_left_alone():
    assert torch.ones(2).cuda().to("meta").exp().device.type == "meta"
    assert nn.Linear(2, 2, device="meta").to_empty(device="cuda:1").weight.device == SECOND


def test_a_device_that_does_not_exist_is_refused():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1).cuda(2)


def test_a_move_copies_unless_the_tensor_is_there_already():
    array = np.ones(3)
    tensor = torch.as_tensor(array, device="cuda")
    assert tensor.cuda() is tensor.to("cuda:0") is tensor
    tensor.cuda(1).zero_()
    array[:] = 5
    assert tensor.tolist() == [1, 1, 1]


def test_assigning_data_moves_a_parameter():
    parameter = nn.Parameter(torch.ones(2))
    parameter.data = torch.zeros(2, device=1)
    assert parameter.device == SECOND


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.equal,
        torch.Tensor.mul_,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: nn.functional.linear(a, weight=b),
        lambda a, b: torch.neg(a, out=b),
        lambda a, b: b[a.long()],
        lambda a, b: torch._foreach_add_([a], [b]),
    ],
)
def test_mixing_devices_raises(mix, other):
    with pytest.raises(RuntimeError, match=MIXED):
        mix(torch.ones(2, 2).cuda(), torch.ones(2, 2, device=other))


def test_a_tensor_from_numpy_is_on_the_host():
    with pytest.raises(RuntimeError, match=MIXED):
        torch.ones(2).cuda() + torch.from_numpy(np.ones(2))


def test_host_scalars_and_indices_mix_with_any_device():
    x = torch.ones(3, device=1)
    x[[0]] = 2.0
    x[1:] = torch.zeros(2)
    result = (torch.tensor(3.0) * x)[torch.tensor([0, 1])]
    assert (result.device, result.tolist()) == (SECOND, [6, 0])
    with pytest.raises(RuntimeError, match=MIXED):
        x * torch.tensor(3.0).cuda()


def test_numpy_needs_a_copy_on_the_host():
    tensor = torch.ones(2).cuda()
    for convert in (torch.Tensor.numpy, np.asarray):
        with pytest.raises(TypeError, match="can't convert cuda:0"):
            convert(tensor)
    assert tensor.cpu().numpy().sum() == 2


def test_printing_shows_the_device():
    assert repr(torch.ones(1, device=1)) == "tensor([1.], device='cuda:1')"
    assert str(torch.ones(1, device=0, requires_grad=True)) == "tensor([1.], device='cuda:0', requires_grad=True)"


def test_legacy_tensor_types_work():
    tensor = torch.ones(2).type(torch.cuda.LongTensor)
    assert (tensor.device, tensor.type()) == (FIRST, "torch.cuda.LongTensor")
    assert tensor.type(torch.FloatTensor).device == CPU
    assert torch.cuda.FloatTensor(2, 3).fill_(1).device == torch.cuda.FloatTensor([1.0]).device == FIRST
    assert isinstance(tensor, torch.cuda.LongTensor)
    assert not isinstance(tensor.cpu(), torch.cuda.LongTensor)


@pytest.mark.parametrize(
    "write", [lambda t: t.add_(1), lambda t: t[0].zero_(), lambda t: torch._foreach_mul_([t], 2.0)]
)
def test_a_write_bumps_the_version_once(write):
    tensor = torch.ones(2).cuda()
    before = tensor._version
    write(tensor)
    assert tensor._version == before + 1


def test_foreach_operators_take_lists_that_span_devices():
    norms = torch._foreach_norm([torch.ones(2, device=1), torch.ones(2, device=0)])
    assert [norm.device for norm in norms] == [SECOND, FIRST]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_only_copies_between_two_devices_are_counted(sim, mode):
    with mode():
        tensor = torch.ones(10).cuda()
        tensor.clone().cpu().cuda(1)
        assert sim.bytes_moved == 0
        other = tensor.to(1)
        assert sim.bytes_moved == 40
        tensor[:5].copy_(other[:5])
        assert sim.bytes_moved == 60


def test_the_byte_count_is_read_only(sim):
    with pytest.raises(AttributeError):
        sim.bytes_moved = 0


def test_memory_figures_follow_the_live_storages():
    tensor = torch.ones(100, device=1)
    view = tensor[:1]
    (tensor + 1).cpu()
    del tensor
    assert [torch.cuda.memory_allocated(k) for k in (0, 1)] == [0, 400]
    assert torch.cuda.max_memory_allocated(1) == 800
    torch.cuda.reset_peak_memory_stats(1)
    assert torch.cuda.max_memory_allocated(1) == 400
    view.resize_(300)
    assert torch.cuda.memory_allocated(1) == 1200
    del view
    assert torch.cuda.memory_allocated(1) == 0


@pytest.mark.parametrize("draw", [lambda d: torch.randn(4, device=d), lambda d: torch.empty(4, device=d).normal_()])
def test_each_device_has_its_own_generator(draw):
    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state(1)
    first, second = draw(1).tolist(), draw(1).tolist()
    assert first != second
    assert draw(0).tolist() == first
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.cuda.set_rng_state(state, 1)
    assert draw(1).tolist() == first


def test_a_generator_can_be_made_for_a_device():
    generators = [torch.Generator("cuda:1").manual_seed(1) for _ in range(2)]
    assert isinstance(generators[0], torch.Generator)
    assert torch.equal(*(torch.randn(3, device=1, generator=generator) for generator in generators))


def test_streams_are_selected_per_device():
    stream = torch.cuda.Stream(1)
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream(1) == stream != torch.cuda.current_stream(0)
    assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1)
    assert torch.cuda.current_device() == 0


def test_a_module_moves_to_the_device_and_dtype_of_a_tensor():
    with simulated_devices(2):
        weight = nn.Linear(2, 2).to(torch.zeros(1, dtype=torch.float64).cuda(1)).weight
        assert (weight.device, weight.dtype) == (torch.device("cuda:1"), torch.float64)


def test_bitwise_operators_take_numbers():
    with simulated_devices(2):
        numbers = torch.arange(3).cuda(1)
        numbers |= 4
        assert ((numbers & 6) ^ 1).tolist() == [5, 5, 7]
