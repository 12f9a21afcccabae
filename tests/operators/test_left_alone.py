"""A model that has no wrapper meets the same torch with dp_patch off, on, and on after an exact call.

Each of these states gets a process of its own, which runs this file. In a single one, the caches of TorchScript and
of the compiler would answer for the later states with what they had learnt in the first.
"""

import contextlib
import copy
import functools
import inspect
import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint

import dp_patch
from dp_patch import _torch
from dp_patch._activation.patch_table import TABLE
from dp_patch.testing import simulated_devices


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.path = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))

    def forward(self, x):
        return x + self.path(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm, self.tags = nn.Embedding(7, 4), nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, ids):
        return self.tags(self.lstm(self.words(ids))[0])


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Cubed(nn.Linear):
    def forward(self, x):
        return Cube.apply(nn.functional.linear(x, self.weight, self.bias))


class Labelled(torch.Tensor):
    pass


class Labels(nn.Linear):
    def forward(self, x):
        return torch.Tensor._make_subclass(Labelled, x) @ self.weight


def _floats(*shape):
    return torch.randn(shape, requires_grad=True)


def _resnet():
    stem, head = nn.Conv2d(3, 4, 3), (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    return nn.Sequential(stem, Residual(), Residual(), *head), (_floats(2, 3, 6, 6),), {}


def _padded_encoder():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    padding = torch.arange(3) >= torch.tensor([[3], [1]])
    return encoder.requires_grad_(False), (torch.randn(2, 3, 4),), {"src_key_padding_mask": padding}


WHOLE_MODELS = {
    "a transformer": lambda: (nn.Transformer(4, 2, 1, 1, 8), (_floats(3, 2, 4), _floats(5, 2, 4)), {}),
    "a padded encoder": _padded_encoder,
    "a ResNet": _resnet,
    "a tagger": lambda: (Tagger(), (torch.randint(7, (2, 3)),), {}),
    "a custom function": lambda: (Cubed(3, 2), (_floats(4, 3),), {}),
    "a tensor subclass": lambda: (Labels(3, 3), (_floats(4, 3),), {}),
}


def subjects(which):
    """Names, each with a module and its arguments: for "whole models", "one sample" of each module too, or "all"."""
    for name, make in WHOLE_MODELS.items():
        torch.manual_seed(0)
        yield name, *make()
    if which == "whole models":
        return
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=True)
        usable = [sample for sample in samples if sample.forward_input is not None]
        for number, sample in enumerate(usable if which == "all" else usable[:1]):
            made, given = sample.constructor_input, sample.forward_input
            yield f"{info.name} {number}", info.module_cls(*made.args, **made.kwargs), given.args, given.kwargs


class Bound(nn.Module):
    """Takes only the tensors among a module's arguments, as tracing and reentrant checkpoints demand."""

    def __init__(self, module, args, kwargs):
        super().__init__()
        self.module = module
        self.leaves, self.layout = tree_flatten((args, kwargs))
        self.tensors = tuple(tensors_in(self.leaves))

    def forward(self, *tensors):
        tensors = iter(tensors)
        args, kwargs = tree_unflatten([next(tensors) if torch.is_tensor(x) else x for x in self.leaves], self.layout)
        return tuple(tensors_in(self.module(*args, **kwargs)))


def tensors_in(value):
    return [leaf for leaf in tree_flatten(value)[0] if torch.is_tensor(leaf)]


def with_gradients(output, module, *arguments):
    total = sum(tensor.square().sum() for tensor in tensors_in(output) if tensor.requires_grad)
    if torch.is_tensor(total):
        total.backward()
    return output, [tensor.grad for tensor in (*module.parameters(), *tensors_in(arguments))]


def called(convert):
    return lambda module, args, kwargs: with_gradients(convert(module)(*args, **kwargs), module, args, kwargs)


def traced(module, args, kwargs):
    bound = Bound(module, args, kwargs)
    trace = torch.jit.trace(bound, bound.tensors, check_trace=False)
    return [node.kind() for node in trace.inlined_graph.nodes()], trace(*bound.tensors)


def exported(module, args, kwargs):
    program = torch.export.export(module, tuple(args), kwargs)
    return [str(node.target) for node in program.graph.nodes], program.module()(*args, **kwargs)


def compiled(backend):
    def convert(module):
        torch._dynamo.reset_code_caches()  # `reset` may need a build with CUDA
        # Called from a function, because the compiler passes over torch's own layers at the top.
        return torch.compile(lambda *args, **kwargs: module(*args, **kwargs), backend=backend, fullgraph=True)

    return called(convert)


def transformed(module, args, kwargs):
    bound = Bound(module, args, kwargs)

    def loss(weights, tensors):
        buffers = {name: buffer.clone() for name, buffer in bound.named_buffers()}
        return sum(output.square().sum() for output in torch.func.functional_call(bound, (weights, buffers), tensors))

    gradients = torch.func.grad_and_value(loss)

    weights, twice = dict(bound.named_parameters()), tuple(torch.stack([x, x]) for x in bound.tensors)
    return gradients(weights, bound.tensors), outcome(
        torch.vmap(gradients, (None, 0), randomness="same"), weights, twice
    )


def checkpointed(reentrant):
    def run(module, args, kwargs):
        bound = Bound(module, args, kwargs)
        return with_gradients(checkpoint(bound, *bound.tensors, use_reentrant=reentrant), module, bound.tensors)

    return run


def looks_of(function):
    views = (inspect.signature, inspect.getsource, inspect.getdoc)
    return [outcome(lambda view=view: str(view(function)).split(" at 0x")[0]) for view in views]


def inspected(module, args, kwargs):
    names = ("__init__", "__call__", "forward", "load_state_dict", "register_parameter", "_apply")
    return {name: looks_of(getattr(module, name)) for name in names}


WAYS = {
    "call": called(lambda module: module),
    "script": called(torch.jit.script),
    "trace": traced,
    "export": exported,
    "compile": compiled("eager"),
    "torch.func": transformed,
    "reentrant checkpoint": checkpointed(True),
    "checkpoint": checkpointed(False),
    "pickle": lambda *subject: (pickle.dumps(subject[0]).count(b"dp_patch"), *unpickled(*subject)),
    "inspect": inspected,
}
unpickled = called(lambda module: pickle.loads(pickle.dumps(module)))


def outcome(function, *args):
    """What it returns, with tensors as their shapes and bytes, or the type of its error."""
    torch.manual_seed(0)
    try:
        return "returns", tree_map_only(torch.Tensor, _contents, function(*args))
    except Exception as error:
        return "raises", type(error).__name__


def _contents(tensor):
    values = tensor.detach().to_dense().contiguous().view(-1).view(torch.uint8)
    return type(tensor).__name__, tuple(tensor.shape), tensor.requires_grad, bytes(values.tolist())


def outcomes(which):
    found = {}
    for name, *subject in subjects(which):
        more = {"compile with autograd": compiled("aot_eager")} if name in WHOLE_MODELS else {}
        for way, run in (WAYS | more).items():
            module, args, kwargs = subject
            args, kwargs = tree_map_only(torch.Tensor, _own_leaf, (args, kwargs))
            found[name, way] = outcome(run, copy.deepcopy(module), args, kwargs)
    for name in {patch.name for patch in TABLE if patch.is_needed and "parallel" not in patch.name.lower()}:
        found[name, "inspect"] = "returns", looks_of(getattr(*_torch.locate(name)))
    found["a custom function's apply", "inspect"] = "returns", looks_of(Cube.apply)
    return found


def _own_leaf(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def exact_output():
    """Simulated devices end before the models run, since they turn the compiler off."""
    count = torch.cuda.device_count()
    with contextlib.nullcontext() if count else simulated_devices(2):
        output = nn.DataParallel(nn.Linear(3, 3).cuda(), [0, 0 if count == 1 else 1])(torch.ones(4, 3).cuda())
    assert type(output) is not torch.Tensor
    return output


def plant_a_lasting_wrapper():
    forward = nn.TransformerEncoder.forward
    nn.TransformerEncoder.forward = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))


def main(state, which, path):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if state != "off":
        dp_patch.enable(mode="exact")
    alive = [exact_output()] if state in ("after an exact call", "with a fault") else []
    if state == "with a fault":
        plant_a_lasting_wrapper()
    with open(path, "wb") as file:
        pickle.dump(outcomes(which), file)
    alive.clear()


def outcomes_in(state, which, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DP_PATCH")}
    command = [sys.executable, __file__, state, which, folder / state]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-3000:]
    return pickle.loads((folder / state).read_bytes())


def differences(got, expected):
    return {key: (got[key], expected[key]) for key in got if got[key] != expected[key]}


@pytest.fixture(scope="module")
def which(request):
    return "all" if request.config.getoption("--exhaustive") else "one sample"


@pytest.fixture(scope="module")
def without_dp_patch(which, tmp_path_factory):
    return outcomes_in("off", which, tmp_path_factory.mktemp("off"))


@pytest.mark.parametrize("way", WAYS)
def test_most_modules_get_through(way, without_dp_patch):
    """Or equal errors would be all that is compared."""
    ends = [end for (_, taken), (end, _) in without_dp_patch.items() if taken == way]
    assert ends.count("returns") > 0.7 * len(ends) > 50


@pytest.mark.parametrize("state", ["on", "after an exact call"])
def test_models_without_a_wrapper_are_left_alone(state, which, without_dp_patch, tmp_path):
    got = outcomes_in(state, which, tmp_path)
    assert got.keys() == without_dp_patch.keys()
    assert differences(got, without_dp_patch) == {}


def test_a_lasting_wrapper_on_a_layer_is_found(without_dp_patch, tmp_path):
    found = differences(outcomes_in("with a fault", "whole models", tmp_path), without_dp_patch)
    assert ("a transformer", "script") in found
    assert not any(name == "a ResNet" for name, _ in found)


if __name__ == "__main__":
    main(*sys.argv[1:])
