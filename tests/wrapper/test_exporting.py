"""Tracing, scripting or exporting a wrapper gives the model's program, on one device."""

import io

import pytest
import torch
from helpers import FEATURES, WIDTH, assert_equal, recorded_warnings, rows
from torch import nn

import dp_patch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(FEATURES, WIDTH)

    def forward(self, x):
        return self.layer(x).softmax(0)  # which replicas would get wrong

    @torch.jit.export
    def features(self, x):
        return self.layer(x)

    def score(self, x):
        return self.layer(x).sum(1)


class Negating(nn.DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        return super().scatter((inputs[0].neg(),), kwargs, device_ids)


def saved(program):
    """Only a program without calls into Python can be saved."""
    torch.jit.save(program, io.BytesIO())
    return program


@pytest.fixture
def home(devices):
    """Device 0, or the CPU if devices are simulated: torch cannot export on a device that it does not really have."""
    return torch.ones(1).cuda().untyped_storage().device


def exported(model, x, **options):
    if not hasattr(torch.compiler, "is_exporting"):
        pytest.skip("this torch does not tell an export from torch.compile")
    if options.get("strict"):
        try:
            torch.compiler.reset()  # as a strict export does
        except ImportError:
            pytest.skip("this build of torch has devices without all of CUDA")
    return torch.export.export(model, (x,), **options).module()


TOOLS = {
    "trace": lambda model, x: saved(torch.jit.trace(model, x)),
    "script": lambda model, x: saved(torch.jit.script(model)),
    "export": lambda model, x: exported(model, x, strict=False),
    "strict export": lambda model, x: exported(model, x, strict=True),
}
BOOKKEEPING = ("prim::GetAttr", "prim::Constant")
with_each_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)


def operators_of(program):
    if hasattr(program, "inlined_graph"):
        return [node.kind() for node in program.inlined_graph.nodes() if node.kind() not in BOOKKEEPING]
    return [node.target for node in program.graph.nodes if node.op == "call_function"]


@with_each_tool
@pytest.mark.parametrize("mode", ["auto", "exact"])
@pytest.mark.parametrize("ids", [[], [0], [0, 1], [99, 1, 0]], ids=str)
@pytest.mark.slow
def test_the_program_is_the_models(devices, home, tool, mode, ids):
    model, x = nn.DataParallel(net := Net().to(home), devices, output_device=devices[1]), rows().to(home)
    model.device_ids = ids
    with dp_patch.enabled(mode=mode):
        program = tool(model, rows().to(home))
    assert_equal(program(x), net(x))
    assert operators_of(program) == operators_of(tool(net, x))


@with_each_tool
@pytest.mark.parametrize("mode", ["auto", "replicas"])
def test_a_model_that_has_trained_and_gone_to_the_cpu_is_exported_there(devices, mode, tool):
    with dp_patch.enabled(mode=mode):
        model, x = nn.DataParallel(Net().cuda(), devices), torch.randn(5, FEATURES)
        with recorded_warnings():  # the default says that stock's softmax would see a shard
            model(rows()).sum().backward()
        assert_equal(tool(model.cpu(), x)(x), model.module(x))


@with_each_tool
def test_wrappers_inside_a_model_are_exported_and_stay_in_it(by_default, home, tool):
    inner = nn.DataParallel(nn.DataParallel(net := Net().to(home), by_default), by_default)
    model, x = nn.Sequential(inner, nn.Tanh()), rows().to(home)
    keys = list(model.state_dict())
    assert_equal(tool(model, x)(x), net(x).tanh())
    assert model[0] is inner and list(model.state_dict()) == keys


def test_a_wrapper_stays_in_its_model_if_scripting_fails(by_default):
    class Unfit(nn.Module):
        def forward(self, *inputs):
            return inputs

    model = nn.Sequential(inner := nn.DataParallel(Unfit(), by_default))
    with pytest.raises(torch.jit.frontend.NotSupportedError):
        torch.jit.script(model)
    assert model[0] is inner


def test_a_script_has_the_models_keys_and_methods(by_default):
    script, x = torch.jit.script(nn.DataParallel(net := Net().cuda(), by_default)), rows()
    assert_equal([script.features(x), dict(script.state_dict())], [net.features(x), dict(net.state_dict())])
    assert torch.jit.script(nn.DataParallel(script, by_default)) is script


def test_another_method_is_traced(by_default):
    model, x = nn.DataParallel(Net().cuda(), by_default), rows()
    program = torch.jit.trace_module(model, {"score": rows(2)}, check_trace=False)
    assert_equal(saved(program).score(x), model.module.score(x))


def test_an_export_has_a_dynamic_batch(by_default, home):
    model, x = nn.DataParallel(Net().to(home), by_default), rows().to(home)
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("batch")}
    assert_equal(exported(model, x, dynamic_shapes=shapes)(x[:7]), model.module(x[:7]))


def with_hook(net, devices):
    model = nn.DataParallel(net, devices)
    model.register_forward_pre_hook(lambda wrapper, args: args[0].neg())
    return model


@pytest.mark.parametrize("wrap", [Negating, with_hook])
def test_what_the_wrapper_adds_is_traced_and_never_dropped_from_a_script(by_default, wrap):
    model, x = wrap(Net().cuda(), by_default), rows()
    assert_equal(TOOLS["trace"](model, x)(x), model.module(-x))
    with pytest.raises(RuntimeError, match="would leave out"):
        torch.jit.script(model)


def test_a_subclass_s_forward_is_scripted(by_default):
    class Own(nn.DataParallel):
        def forward(self, x):
            return 2 * self.module(x)

    model, x = Own(Net().cuda(), by_default), rows()
    assert_equal(torch.jit.script(model)(x), model(x))


def test_scripting_is_patched_only_for_a_wrapper_and_until_disable(devices):
    model, before = nn.DataParallel(Net().cuda(), devices), torch.jit._recursive.create_script_module
    with dp_patch.enabled():
        torch.jit.script(model.module)
        assert torch.jit._recursive.create_script_module is before
        torch.jit.script(model)
    assert torch.jit._recursive.create_script_module is before
    with pytest.raises(torch.jit.frontend.NotSupportedError):
        torch.jit.script(model)
