"""Which calls are exact, on which devices, and where their arguments and outputs go."""

import concurrent.futures
import copy
import gc
import io
import pickle
import types
import weakref

import pytest
import torch
from exact_kit import assert_exact, is_plain, is_spread, own_gradients, with_head
from helpers import FEATURES, ROWS, assert_equal, model_with, rows
from torch import nn
from torch.overrides import _get_current_function_mode_stack

import dp_patch


def across(self, x):
    return self.layer(x).softmax(0)


def by_rows(self, x):
    return self.layer(x).softmax(1)


def is_exact(call):
    return bool(torch.allclose(call(rows()).sum(0).cpu(), torch.ones(1)))


@pytest.mark.parametrize("mode", ["exact", "replicas"])
def test_the_mode_says_which_way_a_plain_wrapper_runs(mode, devices):
    model = model_with(across)
    with dp_patch.enabled(mode=mode):
        assert is_exact(nn.DataParallel(model, devices)) is (mode == "exact")
        assert is_exact(lambda x: nn.parallel.data_parallel(model, x, devices)) is (mode == "exact")


def test_the_variable_sets_the_mode(devices, monkeypatch):
    monkeypatch.setenv("DP_PATCH_MODE", "Exact")
    with dp_patch.enabled():
        assert is_exact(nn.DataParallel(model_with(across), devices))


@pytest.mark.dp_patch(devices=2, mode="exact")
def test_the_marker_sets_the_mode():
    assert is_exact(nn.DataParallel(model_with(across)))


@pytest.mark.parametrize("step", ["scatter", "replicate", "parallel_apply", "gather"])
def test_a_subclass_with_a_step_of_its_own_stays_on_replicas(step, exact):
    own = {step: lambda self, *args: getattr(nn.DataParallel, step)(self, *args)}
    with pytest.warns(dp_patch.DataParallelWarning, match="stays on replicas"):
        assert not is_exact(type("Own", (nn.DataParallel,), own)(model_with(across), exact))
    assert is_exact(type("Plain", (nn.DataParallel,), {})(model_with(across), exact))


def test_a_wrapper_inside_an_exact_call_joins_it(devices):
    def script(wrap):
        inner = wrap(model_with(across))
        return wrap(model_with(lambda self, x: self.inner(x), inner=inner))(rows())

    assert_exact(script, devices)


@pytest.mark.devices(3)
@pytest.mark.parametrize("ids", [[2, 1, 0], [1, 2], [0, 0], [0, 1, 0, 1]], ids=str)
@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.distinct_devices
def test_any_devices_and_any_number_of_rows(ids, count, devices):
    def script(wrap):
        model = model_with(lambda self, x: self.norm(self.layer(x)) + torch.ones(9).cuda(), norm=nn.BatchNorm1d(9))
        with torch.cuda.device(ids[0]):
            model, x = model.cuda(), rows(count).cuda()
        with torch.cuda.device(ids[0] if wrap(model) is model else 0):
            output = wrap(model, device_ids=ids)(x)
        output.sin().sum().backward()
        return output, own_gradients(model)

    report = assert_exact(script, devices, shared=False)
    assert sum(share > 0 for share in report.shares) == min(count, len(ids))


def test_one_row_sends_nothing(simulation):
    with dp_patch.enabled(mode="exact"):
        nn.DataParallel(model_with(across))(rows(1, 6, FEATURES)).sum().backward()
    assert simulation.bytes_moved == 0


@pytest.mark.parametrize("output_device", [1, -1])
@pytest.mark.distinct_devices
def test_another_output_device_gets_whole_tensors(output_device, exact):
    model = model_with(lambda self, x: {"own": [(h := self.layer(x))], "in": types.SimpleNamespace(h=h), "n": 3})
    x = rows()
    output = nn.DataParallel(model, exact, output_device)(x)
    expected = model.layer(x).to("cpu" if output_device < 0 else output_device)
    assert_equal([output["own"][0], output["in"].h, output["n"]], [expected, expected, 3])
    assert is_plain(output["own"][0])
    output["own"][0].sum().backward()
    assert_equal(model.layer.bias.grad, torch.full((9,), float(ROWS)).cuda())


@pytest.mark.distinct_devices
def test_arguments_on_the_host_or_on_another_gpu_are_brought_to_device_0(exact):
    model = model_with(lambda self, x, lengths: (self.layer(x), x.device, lengths.device))
    x, lengths, home = rows(), torch.arange(ROWS), torch.device("cuda:0")
    call = nn.DataParallel(model, exact)
    assert_equal(call(x.cpu(), lengths), (model.layer(x), home, home))
    assert_equal(call(x.cuda(1), lengths), (model.layer(x), home, lengths.device))


def test_a_host_tensor_moves_when_an_operator_needs_it(exact):
    def forward(self, x, scale, shift):
        return (self.layer(x * scale.float()[:, None]) + shift).cumsum(0)

    model, x, scale, shift = model_with(forward), rows(), torch.arange(ROWS), torch.randn(ROWS, 1)
    assert_equal(nn.DataParallel(model, exact)(x, scale, shift), model(x, scale.cuda(), shift.cuda()))


def test_an_edit_of_a_host_tensor_is_not_lost_on_a_copy(exact):
    model = model_with(lambda self, x, total: total.add_(self.layer(x).detach()))
    with pytest.raises(RuntimeError, match="same device"):
        nn.DataParallel(model, exact)(rows(), torch.zeros(ROWS, 9))


def test_weights_on_several_devices_get_stocks_error(exact):
    model = model_with(across)
    model.head = nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="module must have its parameters and buffers on device cuda:0"):
        nn.DataParallel(model, exact)(rows())


BAD = {
    "shapes": lambda h: h + torch.ones(ROWS // 2, 9).cuda(),
    "a view": lambda h: h.view(7, -1),
    "an axis": lambda h: h.sum(2),
    "an index": lambda h: h[torch.tensor([0, ROWS])],
    "an edit": lambda h: h.add_(torch.ones(ROWS // 2, 9).cuda()),
    "devices": lambda h: h * torch.ones(9).cuda(1),
    "a product": lambda h: h @ h,
    "the host": lambda h: h.detach().numpy(),
}


MARKS = {"an index": pytest.mark.out_of_bounds, "devices": pytest.mark.distinct_devices}


@pytest.mark.parametrize("fault", [pytest.param(fault, marks=MARKS.get(fault, ())) for fault in BAD])
def test_bad_input_gets_one_devices_error_and_leaves_no_mode(fault, exact):
    model, modes = model_with(lambda self, x: BAD[fault](self.layer(x))), _get_current_function_mode_stack()
    with pytest.raises(Exception) as expected:
        model(rows())
    with pytest.raises(expected.type) as got:
        nn.DataParallel(model, exact)(rows())
    assert str(got.value) == str(expected.value)
    assert _get_current_function_mode_stack() == modes
    assert is_plain(model.layer(rows()))


def test_threads_share_one_wrapper(exact):
    model = with_head(lambda self, x: self.head(across(self, x)))
    call, batches = nn.DataParallel(model, exact), [rows(5 + number) for number in range(12)]

    def step(function, x):
        return torch.autograd.grad(function(x).square().sum(), model.layer.weight)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(step, [call] * 12, batches)), [step(model, x) for x in batches])


def test_outputs_are_saved_copied_and_printed_as_plain_tensors(exact):
    model, x, file = model_with(by_rows), rows(), io.BytesIO()
    with torch.no_grad():
        outputs, expected = [nn.DataParallel(model, exact)(x) for _ in range(4)], model(x)
    assert all(map(is_spread, outputs))
    outputs[0].label = "mine"
    torch.save(outputs[0], file)
    assert b"dp_patch" not in file.getvalue()
    copies = [
        torch.load(io.BytesIO(file.getvalue())),
        pickle.loads(pickle.dumps(outputs[1])),
        copy.deepcopy(outputs[2]),
    ]
    assert_equal(copies, [expected] * 3)
    assert all(map(is_plain, copies)) and copies[0].label == "mine"
    assert repr(outputs[3].round(decimals=2)) == repr(expected.round(decimals=2))


USES = {
    "a list": lambda output: output.argmax(1).tolist(),
    "numpy": lambda output: torch.from_numpy(output.detach().cpu().numpy()),
    "a loop": lambda output: [row.sum() for row in output],
    "a new tensor": lambda output: torch.as_tensor(output.detach(), dtype=torch.float64),
    "a parameter": lambda output: (own := nn.Parameter(output), type(own)),
    "a variable": lambda output: torch.autograd.Variable(output.data),
    "another device": lambda output: output.to("cuda:1", torch.float64),
    "a plain total": lambda output: torch.zeros(ROWS, 9).cuda().add_(output),
    "a set": lambda output: len({output, output}),
    "its type": lambda output: (output.type(), output.is_cuda, output.get_device(), output.stride(), len(output)),
    "stock's scatter": lambda output: list(nn.parallel.scatter(output, [0, 1])),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.distinct_devices
def test_an_output_behaves_as_a_tensor(use, devices):
    assert_exact(lambda wrap: USES[use](wrap(model_with(by_rows))(rows())), devices)


def test_state_passes_between_the_two_ways(devices):
    def forward(self, x):
        self.total = self.layer(x).detach() + self.total
        return self.total

    def script(wrap):
        model = model_with(forward, total=0)
        call = wrap(model)
        for mode in ("replicas", "exact", "replicas", "exact"):
            with dp_patch.enabled(mode=mode):
                call(rows())
        return model.total

    assert_exact(script, devices, shared=False)


def test_a_call_leaves_no_cycles_and_a_detached_tensor_keeps_no_graph(exact):
    class Marker(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h, token: setattr(ctx, "token", token) or h * 1)
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    gc.collect()
    gc.disable()
    try:
        model, token = model_with(lambda self, x, token: Marker.apply(self.layer(x), token)[:, :2]), nn.Identity()
        kept = nn.DataParallel(model, exact)(rows(), token).detach()
        watchers = [weakref.ref(model), weakref.ref(token), weakref.ref(model.layer.weight)]
        del model, token
        assert [watcher() for watcher in watchers] == [None] * 3
        assert kept[0].shape == (2,)
    finally:
        gc.enable()


def test_outputs_outlive_the_simulation():
    with dp_patch.enabled(mode="exact"):
        with dp_patch.testing.simulated_devices(2):
            output = nn.DataParallel(model_with(by_rows))(rows())
        assert_equal(output.sum(1).detach(), torch.ones(ROWS))
