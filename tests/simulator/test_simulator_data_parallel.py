"""Stock DataParallel runs on simulated devices, with its real mechanics and its real faults."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.parallel import comm

from benchmarks.unchecked import unchecked_devices
from dp_patch.testing import simulated_devices


class Recorder(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.seen = {}
        self.calls = 0

    def forward(self, x):
        self.seen[torch.cuda.current_device()] = (x.device, self.weight.device, len(x), threading.current_thread())
        self.calls += 1
        return super().forward(x)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(3, 2, batch_first=True)

    def forward(self, x):
        self.rnn.flatten_parameters()
        packed = nn.utils.rnn.pack_padded_sequence(x, [x.size(1)] * len(x), batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0] + self.rnn(x)[0]


class HalfUsed(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.used = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x):
        return self.used(x)


def assert_matches_the_cpu(net, x, **options):
    twin = copy.deepcopy(net)
    expected = twin(x)
    expected.abs().sum().backward()
    home = torch.device("cuda", options.get("device_ids", [0])[0])
    output = nn.DataParallel(net.to(home), **options)(x.to(home))
    output.abs().sum().backward()
    assert output.device == home
    torch.testing.assert_close(output.cpu(), expected)
    for parameter, reference in zip(net.parameters(), twin.parameters(), strict=True):
        assert parameter.grad.device == home
        wanted = torch.zeros_like(reference) if reference.grad is None else reference.grad
        assert parameter.grad.layout == wanted.layout
        torch.testing.assert_close(parameter.grad.cpu().to_dense(), wanted.to_dense(), atol=1e-4, rtol=1e-4)


@simulated_devices(3)
def test_each_shard_runs_on_its_own_device_and_thread():
    net = Recorder().cuda()
    nn.DataParallel(net)(torch.ones(8, 3))
    for index, rows in enumerate([3, 3, 2]):
        assert net.seen[index][:3] == (torch.device("cuda", index), torch.device("cuda", index), rows)
    assert len({threading.current_thread(), *(seen[3] for seen in net.seen.values())}) == 4


@simulated_devices(2)
def test_writes_to_replicas_are_lost():
    net = Recorder().cuda()
    nn.DataParallel(net)(torch.ones(4, 3).cuda())
    assert (len(net.seen), net.calls) == (2, 0)


@simulated_devices(2)
def test_a_method_bound_to_the_source_fails_on_the_second_device():
    net = nn.Linear(3, 2).cuda()
    net.forward = net.forward
    with pytest.raises(RuntimeError, match=r"(?s)replica 1 on device 1.*Expected all tensors to be on the same device"):
        nn.DataParallel(net)(torch.ones(4, 3).cuda())


@simulated_devices(2)
def test_a_model_on_the_host_is_refused():
    with pytest.raises(RuntimeError, match="found one of them on device: cpu"):
        nn.DataParallel(nn.Linear(3, 2))(torch.ones(4, 3))


@simulated_devices(2)
def test_batch_norm_keeps_the_statistics_of_the_first_shard():
    net = nn.BatchNorm1d(1, momentum=1.0).cuda()
    nn.DataParallel(net)(torch.tensor([[1.0], [3.0], [10.0], [30.0]]).cuda())
    assert net.running_mean.item() == 2


@simulated_devices(2)
def test_a_broadcast_shares_with_the_first_device_and_fills_buckets_on_the_others():
    tensors = [torch.ones(2).cuda(), torch.arange(3).cuda(), torch.zeros(4).cuda()]
    first, (a, b, c) = comm.broadcast_coalesced(tensors, [0, 1])
    assert [t.data_ptr() for t in first] == [t.data_ptr() for t in tensors]
    assert a.untyped_storage().data_ptr() == c.untyped_storage().data_ptr() != b.untyped_storage().data_ptr()
    a.resize_(3).fill_(7)
    assert (c.tolist(), c._version) == ([7, 0, 0, 0], 0)
    assert tensors[0].tolist() == [1, 1]


def test_a_step_moves_weights_shards_outputs_and_gradients():
    with simulated_devices(2) as sim:
        nn.DataParallel(nn.Linear(3, 2).cuda())(torch.ones(4, 3).cuda()).sum().backward()
    weights, shard, output = 8 * 4, 6 * 4, 4 * 4
    assert sim.bytes_moved == 2 * weights + shard + 2 * output


@pytest.mark.parametrize("device_ids", [[0, 1, 2, 3], [1, 0], [2, 3], [0, 0]])
@simulated_devices(4)
def test_any_device_layout_matches_the_cpu(device_ids):
    assert_matches_the_cpu(nn.Linear(3, 2), torch.randn(7, 3), device_ids=device_ids)


MODELS = {
    "lstm": lambda: (Recurrent(nn.LSTM), torch.randn(4, 5, 3)),
    "gru": lambda: (Recurrent(nn.GRU), torch.randn(4, 5, 3)),
    "sparse": lambda: (nn.Embedding(5, 2, sparse=True), torch.tensor([0, 1, 1, 4])),
    "attention": lambda: (nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True), torch.randn(4, 3, 4)),
    "channels last": lambda: (nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last), torch.randn(4, 3, 4, 4)),
    "unused parameters": lambda: (HalfUsed(), torch.randn(4, 3)),
}


@pytest.mark.parametrize("name", MODELS)
@simulated_devices(2)
def test_outputs_and_gradients_match_the_cpu(name):
    assert_matches_the_cpu(*MODELS[name]())


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="older versions of DataParallel break complex parameters")
@simulated_devices(2)
def test_complex_parameters_match_the_cpu():
    assert_matches_the_cpu(nn.Linear(3, 2, dtype=torch.cfloat), torch.randn(4, 3, dtype=torch.cfloat))


@pytest.mark.parametrize("name", MODELS)
@simulated_devices(2)
def test_inference_mode_matches_the_cpu(name):
    net, x = MODELS[name]()
    expected = net.eval()(x)
    model = nn.DataParallel(net.cuda(1), device_ids=[1, 0])
    with torch.inference_mode():
        output = model(x)
        assert output.get_device() == 1
        torch.testing.assert_close(output.cpu(), expected)


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)

    def forward(self, x):
        return (self.fc(x) * 2 + torch.ones(2, device=x.device)).tanh()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@simulated_devices(2)
def test_a_scripted_module_matches_the_cpu_also_once_it_is_optimized():
    net, x = Scripted(), torch.randn(4, 3)
    (expected,) = torch.autograd.grad(net(x).sum(), net.fc.weight)
    model = nn.DataParallel(torch.jit.script(net).cuda())
    for _ in range(4):
        (gradient,) = torch.autograd.grad(model(x).sum(), model.module.fc.weight)
        assert gradient.is_cuda
        torch.testing.assert_close(gradient.cpu(), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@simulated_devices(2)
def test_a_trace_may_have_several_numbers_in_it():
    def scale(x):
        return (x * 2 + 2) * 3

    x = torch.randn(4, 3, device="cuda:1")
    torch.testing.assert_close(torch.jit.trace(scale, x)(x), scale(x))


@simulated_devices(2)
def test_an_rnn_flattens_its_weights():
    assert len({p.untyped_storage().data_ptr() for p in nn.LSTM(2, 2).cuda().parameters()}) == 1


def test_unchecked_devices_train_without_modes():
    net, x = Recorder(), torch.randn(8, 3)
    (expected,) = torch.autograd.grad(nn.Linear.forward(net, x).square().sum(), net.weight)
    with unchecked_devices(4):
        assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
        nn.DataParallel(net.cuda())(x.cuda() + torch.zeros(3, device=x.device)).square().sum().backward()
    assert sorted(net.seen) == [0, 1, 2, 3]
    torch.testing.assert_close(net.weight.grad, expected)
