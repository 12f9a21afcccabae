"""fakecuda behaves as CUDA does, under stock DataParallel. `make test-rig` runs this on its devices."""

import copy
import io
import subprocess
import sys
import threading

import fakecuda
import pytest
import torch
from torch import nn
from torch.cuda import nccl
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error")
SAME_DEVICE = "Expected all tensors to be on the same device"


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(4, 5, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x)[0]


def conv_net():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2)


MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)), (4,)),
    "conv": (conv_net, (2, 6, 6)),
    "lstm": (lambda: Recurrent(nn.LSTM), (3, 4)),
    "gru": (lambda: Recurrent(nn.GRU), (3, 4)),
    "transformer": (encoder, (3, 8)),
}


@pytest.mark.parametrize("mode", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("name", MODELS)
def test_training_matches_the_cpu(name, optimizer, mode):
    torch.manual_seed(0)
    make, shape = MODELS[name]
    reference = make().double()
    parallel = nn.DataParallel(copy.deepcopy(reference).cuda(), [0, 1])
    optimizers = [optimizer(m.parameters(), lr=0.01, **mode) for m in (reference, parallel)]
    for _ in range(3):
        x = torch.randn(6, *shape, dtype=torch.double)
        if name == "conv":  # batch statistics are per replica, so give both the same
            x = torch.cat([x[:3], x[:3]])
        expected, actual = reference(x), parallel(x)
        assert actual.device == torch.device("cuda:0")
        assert_close(actual.cpu(), expected)
        weights = torch.randn_like(expected)
        for output, opt in zip((expected, actual), optimizers, strict=True):
            opt.zero_grad()
            (output * weights.to(output.device)).sum().backward()
            opt.step()
        for p, q in zip(reference.parameters(), parallel.parameters(), strict=True):
            assert_close(q.grad.cpu(), p.grad)
            assert_close(q.cpu(), p)


class Probe(nn.Linear):
    def __init__(self, body):
        super().__init__(2, 2)
        self.body = body
        self.calls = 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.body(self, x)


def test_replica_state_is_lost_except_in_place_on_device_0():
    def body(self, x):
        self.calls += 1
        self.total += x.get_device() + 1
        assert torch.cuda.current_device() == x.get_device() == self.weight.get_device()
        return x

    module = Probe(body).cuda()
    nn.DataParallel(module, [0, 1])(torch.ones(4, 2))
    assert (module.calls, module.total.item()) == (0, 1)


def test_plain_tensor_attribute_stays_on_device_0():
    module = Probe(lambda self, x: x * self.scale).cuda()
    module.scale = torch.ones(2, device="cuda:0")
    with pytest.raises(RuntimeError, match=f"(?s)replica 1 on device 1.*{SAME_DEVICE}"):
        nn.DataParallel(module, [0, 1])(torch.ones(4, 2))


def test_only_host_scalars_and_indices_mix_with_a_device():
    x = torch.ones(2, 2, device="cuda:1")
    assert (x + torch.tensor(1.0)).device == x[torch.tensor([0])].device == x.device
    for other in (x.cpu(), x.cuda(0)):
        for op in (torch.add, torch.mm, lambda a, b: torch.cat([a, b])):
            with pytest.raises(RuntimeError, match=SAME_DEVICE):
                op(x, other)
    with pytest.raises(RuntimeError, match=SAME_DEVICE):
        x + torch.tensor(1.0, device="cuda:0")
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        x.cuda(torch.cuda.device_count())
    with pytest.raises(TypeError):
        x.numpy()


def test_a_broadcast_gives_slices_of_one_bucket_and_is_counted():
    a, b = torch.ones(3, device="cuda:0"), torch.ones(5, device="cuda:0")
    fakecuda.traffic(reset=True)
    before = fakecuda.memory()["cuda:1"]["live"]
    (a0, b0), (a1, b1) = nn.parallel.comm.broadcast_coalesced([a, b], [0, 1])
    assert a0 is a and b0 is b and a1.untyped_storage() is b1.untyped_storage()
    assert fakecuda.traffic() == {("cuda:0", "cuda:1"): {"bytes": 32, "copies": 1}}
    assert fakecuda.memory()["cuda:1"]["live"] == before + 32
    a1.add_(1)
    assert (a1._version, b1._version) == (1, 0)
    del a1, b1
    assert fakecuda.memory()["cuda:1"]["live"] == before


def test_backward_runs_on_one_thread_per_device():
    threads = {threading.get_ident()}
    for index in (0, 1):
        x = torch.ones(1, device=index, requires_grad=True)
        x.register_hook(lambda grad: threads.add(threading.get_ident()))
        (x * 2).sum().backward()
    assert len(threads) == 3


def test_copy_on_write_survives_reads():
    x = torch.zeros(2, device="cuda:1")
    clone = torch._lazy_clone(x)
    batch = torch.randn(4, 2, device="cuda:1") + clone + 5
    assert torch._C._is_cow_tensor(clone)
    nn.functional.batch_norm(batch, clone, torch.ones_like(x), training=True)
    assert clone.all() and not x.any()


def test_autocast_reaches_the_replicas():
    parallel = nn.DataParallel(nn.Linear(2, 2).cuda(), [0, 1])
    with torch.autocast("cuda"):
        output = parallel(torch.ones(4, 2))
        scores = output.log_softmax(1)
    assert (output.dtype, scores.dtype) == (torch.float16, torch.float32)
    scores.sum().backward()


def test_each_device_has_its_own_generator():
    torch.manual_seed(1)
    host = torch.get_rng_state()
    a, b = (nn.functional.dropout(torch.ones(64, device=index)) for index in (0, 1))
    assert a.tolist() == b.tolist() and torch.get_rng_state().equal(host)


def test_saving_and_copying_keep_the_device():
    x = torch.randn(3, device="cuda:1")
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert_close(torch.load(file), x)
    assert_close(copy.deepcopy(x), x)


def test_child_processes_inherit_the_devices():
    code = "import torch; print(torch.cuda.device_count())"
    assert int(subprocess.check_output([sys.executable, "-c", code])) == torch.cuda.device_count()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_kernels_of_synchronised_batch_norm_agree_with_batch_norm(layout):
    norm = nn.BatchNorm2d(3).cuda()
    x = torch.randn(7, 3, 2, 2).cuda().to(memory_format=layout).requires_grad_()
    nn.init.normal_(norm.weight)
    running = [norm.running_mean.clone(), norm.running_var.clone()]
    grad = torch.randn_like(x)
    out = norm(x)
    out.backward(grad)
    with torch.no_grad():
        parts = x.split(4)
        counts = torch.tensor([16.0, 12.0]).cuda()
        local = map(torch.stack, zip(*(torch.batch_norm_stats(part, 1e-5) for part in parts), strict=True))
        pair = torch.batch_norm_gather_stats_with_counts(x, *local, *running, 0.1, 1e-5, counts)
        sums_of_parts = [
            torch.batch_norm_backward_reduce(own_grad, part, *pair, norm.weight, True, True, True)
            for own_grad, part in zip(grad.split(4), parts, strict=True)
        ]
        sums = [a + b for a, b in zip(*sums_of_parts, strict=True)]
        assert_close(torch.batch_norm_elemt(x, norm.weight, norm.bias, *pair, 1e-5), out)
        assert_close(torch.batch_norm_backward_elemt(grad, x, *pair, norm.weight, *sums[:2], counts.int()), x.grad)
    assert_close([*running, *sums[2:]], [norm.running_mean, norm.running_var, norm.weight.grad, norm.bias.grad])


def test_collectives_sum_split_and_join():
    def on_each(*rows):
        return [torch.tensor(row, dtype=torch.float32).cuda(index) for index, row in enumerate(rows)]

    inputs = on_each([1, 2], [10, 20])
    halves = on_each([0], [0])
    wholes = on_each([0, 0], [0, 0])
    nccl.reduce_scatter(inputs, halves)
    nccl.all_gather(halves, wholes)
    nccl.all_reduce(inputs)
    assert [own.tolist() for own in (*halves, *wholes, *inputs)] == [[11], [22], *[[11, 22]] * 4]


@pytest.mark.parametrize("forgotten", [None, "wait for the producer", "wait for the result", "record the stream"])
def test_each_missing_precaution_is_a_race(forgotten):
    side = torch.cuda.Stream(0)
    main = torch.cuda.current_stream(0)
    with fakecuda.trace() as entries:
        x = torch.ones(4, device="cuda:0")
        if forgotten != "wait for the producer":
            side.wait_stream(main)
        if forgotten != "record the stream":
            x.record_stream(side)
        with torch.cuda.stream(side):
            y = x * 2
        del x
        if forgotten != "wait for the result":
            main.wait_stream(side)
        y.sum()
    assert bool(fakecuda.races(entries)) == bool(forgotten)


def test_devices_overlap_unless_the_host_waits_for_each():
    def seconds(step):
        with fakecuda.trace(dry=True):
            matrices = [torch.empty(8192, 8192, device=f"cuda:{index}") for index in range(2)]
            step(matrices[0] @ matrices[0])  # the first use of a kernel is slow on the host
        with fakecuda.trace(dry=True) as entries:
            for own in matrices:
                step(own @ own)
        return fakecuda.timing(entries, fakecuda.Hardware(half=1e13, single=1e13, memory=1e12, link=1e10)).seconds

    product = 2 * 8192**3 / 1e13
    assert seconds(lambda y: y) == pytest.approx(product, rel=0.1)
    assert seconds(lambda y: y.sum().item()) == pytest.approx(2 * product, rel=0.1)


def test_a_process_whose_last_step_is_a_backward_exits_cleanly():
    """The long interval keeps the device's thread from the GIL. Without the wait at exit, about a third abort."""
    code = (
        "import sys, torch; sys.setswitchinterval(10); "
        "(torch.ones(3, device='cuda', requires_grad=True) * 2).sum().backward()"
    )
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
