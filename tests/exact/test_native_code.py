"""Code that gets at a spread tensor without asking its class gives one device's result, or names the remedy."""

import io
import subprocess
import sys

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from exact_kit import assert_exact, is_plain, is_simulated, is_spread, own_gradients, with_head
from helpers import ROWS, WIDTH, assert_like_one_device, model_with, rows
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import Variable, forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import comm
from torch.utils._pytree import tree_flatten

import dp_patch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def other():
    return (torch.arange(1.0 * ROWS * WIDTH).view(ROWS, WIDTH) / 100).cuda()


def head():
    return nn.Linear(WIDTH, 2).cuda()


class Scales(nn.Module):
    def __init__(self, scale, as_buffer=False):
        super().__init__()
        (self.register_buffer if as_buffer else self.__setattr__)("scale", scale)

    def forward(self, x):
        return x * self.scale


class Labelled(Tensor):
    pass


class Double(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


def saved_scale(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()), map_location="cpu").scale.detach().cpu()


def set_on_a_script(h):
    script = torch.jit.script(Scales(other()))
    script.scale = h
    return script(other()), saved_scale(script)


def in_fake_mode(h):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        shapes = tuple(mode.from_tensor(h).sum(0).shape), tuple((h * 2).shape)
    return shapes, h * 1


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def compiled_once_for_many(h):
    function = compiled(lambda batch: batch["rows"][0].sin())
    return [function({"rows": [value]}) for value in (*(h * n for n in range(12)), other())]


def set_as_data(h):
    plain = other()
    plain.data = h
    return plain


def with_a_tangent(h):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(forward_ad.make_dual(other(), h).sin()))


def unpacked_by_a_hook(h):
    leaf = other().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: h.detach()):
        result = leaf.sin()
    return torch.autograd.grad(result.sum(), leaf)


def retained_and_edited(h):
    doubled = Double.apply(h)
    doubled.retain_grad()
    doubled[:, 0] = 0
    doubled.mul_(3).square().sum().backward(retain_graph=True)
    return doubled.grad.clone()


def unasked(function):
    def run(h):
        with torch._C.DisableTorchFunctionSubclass():
            return function(h)

    return run


def dlpack(h):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(h.detach())).tolist()


WORKS = {
    "a trace": lambda h: torch.jit.trace(head(), h)(other()),
    "a trace of a function": lambda h: torch.jit.trace(lambda x: x.sin() * x.shape[0], h)(other()[:7]),
    "an unchecked trace": lambda h: torch.jit.trace(lambda x: x.shape[0] * x, h, check_trace=False)(other()[:7]),
    "a trace by keywords": lambda h: torch.jit.trace(head(), example_kwarg_inputs={"input": h})(other()),
    "a trace of a method": lambda h: torch.jit.trace_module(head(), {"forward": h})(other()),
    "a trace's check": lambda h: torch.jit.trace(head(), other(), check_inputs=[(h,)])(h),
    "a trace's constant": lambda h: torch.jit.trace(Scales(h.detach()), other())(other()),
    "a trace's buffer": lambda h: saved_scale(torch.jit.trace(Scales(h.detach(), as_buffer=True), other())),
    "a trace for ONNX": lambda h: [node.kind() for node in torch.jit._get_trace_graph(head(), (h,))[0].nodes()],
    "a script's attribute": lambda h: torch.jit.script(Scales(h))(other()),
    "a saved script": lambda h: saved_scale(torch.jit.script(Scales(h))),
    "an attribute set on a script": set_on_a_script,
    "make_fx": lambda h: make_fx(lambda x: x.sin() * 2)(h)(other()),
    "a compiled loss": lambda h: compiled(lambda x: F.mse_loss(x, x.detach() * 2))(h),
    "a compiled attribute": lambda h: compiled(Scales(h))(other()),
    "a compiled closure": lambda h: compiled(lambda x: x * h)(other()),
    "one compilation for many": compiled_once_for_many,
    "to_dlpack": dlpack,
    "Variable": lambda h: (Variable(h).mul_(2), h.detach() * 1),
    "Variable, reshaped in place": lambda h: Variable((h * 1).unsqueeze_(0)) * 1,
    "as_tensor": lambda h: (torch.as_tensor(h), torch.as_tensor(h.detach(), dtype=torch.float64)),
    "a list of numbers": lambda h: torch.tensor([h.detach()[:, 0][3], h.detach().sum()]),
    "_make_subclass": lambda h: Tensor._make_subclass(Labelled, h).as_subclass(Tensor),
    "a cast to its class": lambda h: h.cpu().as_subclass(type(h)).mean(),
    "a function of such a cast": lambda h: Double.apply(h.as_subclass(type(h))),
    "a leaf of its class": lambda h: Tensor._make_subclass(type(h), other(), True) * h,
    "a call of its class": lambda h: type(h)([1.0, 2.0]) * 2,
    "a parameter": lambda h: nn.Parameter(h) * 1,
    ".data =": set_as_data,
    "set_": lambda h: other().set_(h.detach()),
    "flatten_dense_tensors": lambda h: torch._utils._flatten_dense_tensors([h, h]),
    "broadcast": lambda h: comm.broadcast(h.detach(), [0, torch.cuda.device_count() - 1])[-1].cpu(),
    "make_dual": with_a_tangent,
    "a saved-tensor hook": unpacked_by_a_hook,
    "retain_grad and an edit": retained_and_edited,
    "an operator, unasked": lambda h: unasked(torch.sin)(h.detach()),
    "tolist, unasked": lambda h: torch.tensor(unasked(lambda x: x.tolist())(h)),
    "backward, unasked": unasked(lambda h: h.backward(other(), retain_graph=True)),
}
FAKES = {
    "export": lambda h: (torch.export.export(head(), (h,)).module()(other()), h * 1),
    "an exported constant": lambda h: (torch.export.export(Scales(h.detach()), (other(),)).module()(other()), h * 1),
    "make_fx before dispatch": lambda h: make_fx(lambda x: x.sin() * 2, pre_dispatch=True)(h)(other()),
    "fake mode": in_fake_mode,
}
PLACES = ("inside the call", "after the call", "after it was gathered", "stored by replicas")


def script_for(use, place):
    def forward(self, x):
        h = self.layer(x)
        if place == "stored by replicas":
            self.h = h
        return use(checked(h)) if place == "inside the call" else h

    def checked(h):
        assert is_plain(h) != dp_patch.is_enabled()
        assert is_spread(h) == (dp_patch.is_enabled() and place != "after it was gathered")
        return h

    def script(wrap):
        model = model_with(forward)
        result = wrap(model)(rows())
        if place == "after it was gathered":
            result.untyped_storage()
        if place != "inside the call":
            result = use(checked(model.h if place == "stored by replicas" else result))
        leaves = [leaf for leaf in tree_flatten(result)[0] if torch.is_tensor(leaf) and leaf.requires_grad]
        if leaves:
            sum(leaf.square().sum().cpu() for leaf in leaves).backward()
        return result, own_gradients(model)

    return script


def assert_works(use, place, devices):
    torch._dynamo.reset_code_caches()
    mode = "replicas" if place == "stored by replicas" else "exact"
    assert_like_one_device(script_for(use, place), devices, mode=mode)


@pytest.mark.filterwarnings("ignore:.*(torch.compile|forward-mode):dp_patch.DataParallelWarning")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("use", WORKS | FAKES)
@pytest.mark.slow
def test_gives_one_devices_result(use, place, devices):
    if use in FAKES and is_simulated(other()):
        pytest.skip("torch cannot fake a tensor on a device that it does not really have")
    assert_works((WORKS | FAKES)[use], place, devices)


@pytest.mark.parametrize("use", ["an unchecked trace", "a saved script", "make_fx", "a cast to its class"])
def test_gives_one_devices_result_after_disable(use, devices):
    assert_works(dp_patch.disabled()(WORKS[use]), "after the call", devices)


def reshaped_in_place(h):
    edited = h.detach() * 1
    return unasked(lambda x: x.narrow(0, -1, 1))(edited.t_())


def with_a_part_of_the_gradient(h):
    return torch.autograd.grad(unasked(torch.sin)(h).sum() + h.sum(), h)


REFUSED = {
    "a gradient through Tensor()": lambda h: Tensor(h),
    "a gradient through as_tensor": lambda h: torch.as_tensor(h, dtype=torch.float64),
    "a gradient through a sparse tensor": lambda h: torch.sparse_coo_tensor(
        torch.arange(ROWS).cuda()[None], h
    ).to_dense(),
    "autograd.grad past native code": with_a_part_of_the_gradient,
    "an old shape": reshaped_in_place,
    "swap_tensors": lambda h: torch.utils.swap_tensors(other(), h.detach()),
}


@pytest.mark.parametrize("place", PLACES[1:])
@pytest.mark.parametrize("use", REFUSED)
def test_is_right_or_names_the_remedy(use, place, devices):
    try:
        assert_works(REFUSED[use], place, devices)
    except RuntimeError as error:
        assert "dp_patch: " in str(error) and "as_subclass" in str(error)


def test_a_gradient_that_does_not_pass_native_code_is_not_refused(devices):
    def use(h):
        weight = other().requires_grad_()
        return torch.autograd.grad((torch.as_tensor(h, dtype=torch.float64) * weight).sum(), weight)

    assert_works(use, "after the call", devices)


@pytest.mark.parametrize("mask_check", [True, False])
@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_an_encoder_after_the_call_gives_one_devices_values_at_padded_places(method, mask_check, devices):
    def script(wrap):
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4), mask_check=mask_check).cuda().eval()
        padding = (torch.arange(5) > torch.arange(ROWS)[:, None] % 5).cuda()
        with torch.no_grad():
            steps = wrap(nn.Linear(3, 4).cuda())(rows(ROWS, 5, 3))
            assert is_spread(steps) == dp_patch.is_enabled()
            return getattr(encoder, method)(steps, src_key_padding_mask=padding)

    assert_like_one_device(script, devices, mode="exact")


COMPILED_AFTERWARDS = """
import sys, torch, dp_patch
from dp_patch._record import first_call

class Labelled(torch.Tensor):
    pass

def label(x):
    return torch.Tensor._make_subclass(Labelled, x) * 2

with dp_patch.enabled():
    first_call.hold()  # simulated devices would import the compiler before this
    import torch._dynamo
if "torch._dynamo.polyfills.tensor" in sys.modules:
    assert type(torch.compile(label, backend="eager", fullgraph=True)(torch.ones(2))) is Labelled
"""


@pytest.mark.slow
def test_a_compiler_that_was_imported_meanwhile_still_makes_subclasses_after_disable():
    child = subprocess.run([sys.executable, "-c", COMPILED_AFTERWARDS], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


ON_A_GPU = """
import torch, dp_patch

dp_patch.enable(mode="exact")
layer, x = torch.nn.Linear(64, 64).cuda().requires_grad_(False), torch.randn(32, 64).cuda()
output = torch.nn.DataParallel(layer, [0, 0])(x)
assert type(output) is not torch.Tensor
for kernel in (torch.sin, torch.sum, lambda h: torch.mm(h, layer.weight)):  # each reads through `const_data_ptr`
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            kernel(output)
    except RuntimeError as error:
        assert "dp_patch.rowwise" in str(error), error
    else:
        raise AssertionError("a kernel was launched on memory that is not there")
    torch.cuda.synchronize()
torch.testing.assert_close(output.cpu(), layer(x).cpu(), rtol=1e-3, atol=1e-3)
"""


@pytest.mark.skipif(
    not (torch.cuda.is_available() and hasattr(torch._C, "_set_storage_access_error_msg")), reason="needs a real GPU"
)
def test_a_kernel_that_only_reads_gets_an_error_and_the_gpu_lives_on():
    """In a process of its own, because a failure would leave this one without its GPU."""
    child = subprocess.run([sys.executable, "-c", ON_A_GPU], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


@pytest.mark.filterwarnings("ignore:.*torch.func transform")
@pytest.mark.parametrize("edit", [torch.Tensor.mul, torch.Tensor.mul_])
def test_functionalize_takes_a_spread_tensor_and_passes_edits_on(devices, edit):
    def forward(self, x):
        hidden = self.layer(x)
        return self.head(torch.func.functionalize(edit)(hidden, 2) + hidden)

    def script(wrap):
        with torch.no_grad():
            return wrap(with_head(forward))(rows())

    assert_exact(script, devices)
