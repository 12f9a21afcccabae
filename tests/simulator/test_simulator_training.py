"""Autograd, mixed precision, optimizers and data loading keep track of simulated devices."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from dp_patch.testing import simulated_devices


@pytest.fixture(autouse=True)
def _devices():
    with simulated_devices(2):
        yield


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("is_packed", [False, True])
def test_an_rnn_refuses_a_state_that_is_not_contiguous_as_cudnn_does(kind, is_packed):
    def run(device):
        steps, state = torch.ones(5, 2, 3, device=device), torch.ones(2, 4, 3, device=device)[:, :2]
        given = nn.utils.rnn.pack_padded_sequence(steps, [5, 5]) if is_packed else steps
        return kind(3, 3, num_layers=2).to(device)(given, (state, state) if kind is nn.LSTM else state)

    run("cpu")
    with pytest.raises(RuntimeError, match="hx is not contiguous"):
        run("cuda:1")
    with torch.backends.cudnn.flags(enabled=False):
        run("cuda:1")


def copy_into(x):
    return torch.zeros(2, device=1).copy_(x)


def assign_into(x):
    target = torch.zeros(2, device=1)
    target[:] = x
    return target


@pytest.mark.parametrize("home", ["cpu", "cuda:0"])
@pytest.mark.parametrize("send", [lambda x: x.to(1), copy_into, assign_into])
def test_first_and_second_gradients_return_to_their_device(send, home):
    x = torch.tensor([1.0, 2.0], device=home, requires_grad=True)
    (slope,) = torch.autograd.grad(send(x * 1).pow(3).sum(), x, create_graph=True)
    slope.sum().backward()
    assert slope.device == x.grad.device == torch.device(home)
    assert x.grad.tolist() == [6, 12]


def test_a_host_scalar_gets_its_gradient_on_the_host():
    scales = torch.ones(2, requires_grad=True)
    (scales[0] * torch.ones(3, device=1)).sum().backward()
    assert (scales.grad.is_cuda, scales.grad.tolist()) == (False, [3, 0])


def test_hooks_and_callbacks_see_devices():
    seen = []

    def hook(gradient):
        seen.append(gradient.get_device())
        torch.autograd.Variable._execution_engine.queue_callback(lambda: seen.append(gradient.to(0).get_device()))

    x = torch.ones(2, device=1, requires_grad=True)
    x.register_hook(hook)
    x.sum().backward()
    assert seen == [1, 0]


class Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, combine):
        ctx.combine = combine
        return x.clone(), x.to(1)

    @staticmethod
    def backward(ctx, *gradients):
        return ctx.combine(*gradients), None


def test_the_gradient_of_an_unused_output_is_on_that_outputs_device():
    def combine(near, far):
        assert far.get_device() == 1
        return near + far.to(near.device)

    x = torch.ones(2, device=0, requires_grad=True)
    Spread.apply(x, combine)[0].sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_a_gradient_on_the_wrong_device_is_refused():
    x = torch.ones(2, device=0, requires_grad=True)
    with pytest.raises(RuntimeError, match="expected device cuda:0 but got cuda:1"):
        Spread.apply(x, lambda near, far: far)[1].sum().backward()
    with pytest.raises(RuntimeError, match="same device"):
        x.grad = torch.ones(2, device=1)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_on_the_same_device_with_the_same_random_numbers(reentrant):
    def block(x):
        return nn.functional.dropout(x) * torch.ones(1, device=x.device) * torch.ones(1).cuda()

    class Net(nn.Module):
        def forward(self, x):
            return checkpoint(block, x, use_reentrant=reentrant)

    x = torch.ones(4, 50, device=0, requires_grad=True)
    output = nn.DataParallel(Net())(x)
    output.sum().backward()
    assert torch.equal(x.grad, output)


def test_activations_can_be_saved_on_the_host():
    x = torch.full((2,), 3.0, device=1, requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = (x * x).sum()
    loss.backward()
    assert (x.grad.get_device(), x.grad.tolist()) == (1, [6, 6])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_follows_the_cuda_rules(dtype):
    net = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(), nn.Linear(3, 3)).cuda()
    with torch.autocast("cuda", dtype=dtype):
        hidden = net(torch.randn(4, 2, 3).cuda())
        assert (hidden.dtype, hidden.softmax(-1).dtype) == (dtype, torch.float32)
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
        loss = nn.functional.mse_loss(hidden, torch.ones(4, 2, 3).cuda())
    loss.backward()
    assert {(p.grad.dtype, p.grad.get_device()) for p in net.parameters()} == {(torch.float32, 0)}
    assert net[1].running_mean.any()


@pytest.mark.parametrize("layer", [nn.AvgPool3d(2), nn.RReLU(0.25, 0.25)], ids=["pooling", "a kernel that writes"])
def test_float16_works_where_the_cpu_lacks_a_kernel(layer):
    x = torch.randn(2, 2, 2, 2).half()
    results = []
    for given in (x.float(), x.cuda()):
        output = layer(given.requires_grad_())
        output.sum().backward()
        assert output.dtype == given.dtype
        results.append([own.detach().cpu().half() for own in (output, given.grad)])
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:.*GradScaler.*deprecated")
def test_grad_scaler_skips_the_step_that_overflows():
    net = nn.Linear(1, 1, bias=False).cuda()
    nn.init.ones_(net.weight)
    optimizer, scaler = torch.optim.SGD(net.parameters(), lr=1), torch.cuda.amp.GradScaler(init_scale=2.0**16)
    weights = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = nn.DataParallel(net)(torch.ones(2, 1).cuda()).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        weights.append(net.weight.item())
    assert (weights, scaler.get_scale()) == ([1, -1], 2.0**15)


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}])
def test_clipping_and_stepping_across_devices_match_the_cpu(options):
    def train(net, **options):
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.1, **options)
        for _ in range(2):
            optimizer.zero_grad()
            for parameter in net.parameters():
                parameter.square().sum().backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
        return [parameter.cpu() for parameter in net.parameters()]

    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    expected = train(copy.deepcopy(net))
    net[0].cuda(0)
    net[1].cuda(1)
    torch.testing.assert_close(train(net, **options), expected)


def test_a_compiled_module_runs():
    net, x = nn.Linear(3, 2).cuda(1), torch.ones(4, 3, device=1)
    assert torch.equal(torch.compile(net, backend="eager", fullgraph=True)(x), net(x))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_pins_its_batches(workers):
    loader = DataLoader(range(4), batch_size=2, num_workers=workers, pin_memory=True)
    assert [batch.cuda(non_blocking=True).tolist() for batch in loader] == [[0, 1], [2, 3]]
