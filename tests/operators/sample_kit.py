"""Running one of torch's samples on plain tensors and on spread ones, and comparing all that can be seen."""

import warnings

import torch
from exact_kit import Runs, spread
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only

import dp_patch


def tensors_in(value):
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def is_dense(tensor):
    return tensor.layout is torch.strided and not tensor.is_nested


def on_device(value):
    """Each tensor as a leaf of its own."""
    return tree_map_only(torch.Tensor, lambda own: own.detach().cuda().requires_grad_(own.requires_grad), value)


def splits_of(value):
    """Each tensor along each of its axes. Then all together, where they have the first one's length there."""
    tensors = tensors_in(value)
    for position, tensor in enumerate(tensors):
        for axis, length in enumerate(tensor.shape if tensor.numel() else ()):
            if length > 1:
                yield {position: axis}
                alike = [i for i, own in enumerate(tensors) if own.numel() and own.shape[axis : axis + 1] == (length,)]
                if position == 0 and len(alike) > 1:
                    yield dict.fromkeys(alike, axis)


def _seen(tensors):
    return [own.detach().cpu().clone() if own is not None else None for own in tensors]


def observe(function, arguments, split=None, devices=None, module=None):
    """What `function(*arguments)` does, and whether nothing was gathered for it. `split` maps positions to axes."""
    leaves, positions = tensors_in(arguments), iter(range(1000))

    def operand(leaf):
        axis = (split or {}).get(next(positions))
        return leaf.clone() if axis is None else spread(leaf, axis, devices)

    args, kwargs = operands = tree_map_only(torch.Tensor, operand, arguments)
    holder = Runs()
    holder.inner = module
    runner = holder if split is None else nn.DataParallel(holder, devices)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = runner(lambda: function(*args, **kwargs))
    outputs = tensors_in(result)
    seen = {
        "other results": [leaf for leaf in tree_flatten(result)[0] if type(leaf) in (bool, int, str, torch.Size)],
        "forms": [(own.shape, own.dtype, own.device, own.requires_grad) for own in outputs],
        "returned operands": {
            (i, j) for i, a in enumerate(outputs) for j, b in enumerate(tensors_in(operands)) if a is b
        },
        "results": _seen(outputs),
        "operands": _seen(tensors_in(operands)),
        "gradients": _gradients(outputs, [*leaves, *holder.parameters()]),
        "buffers": _seen(holder.buffers()),
    }
    with torch.no_grad():
        for own in tensors_in(operands):
            own.zero_()
    seen["results after an edit of the operands"] = _seen(outputs)
    return seen, split is not None and not dp_patch.explain(holder).gathers


def _gradients(outputs, leaves):
    outputs = [own for own in outputs if own.requires_grad and is_dense(own)]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    if not outputs or not leaves:
        return []
    seeds = [torch.arange(1.0, own.numel() + 1).sin().view(own.shape).to(own.device, own.dtype) for own in outputs]
    return _seen(torch.autograd.grad(outputs, leaves, seeds, allow_unused=True))


def assert_same(got, expected, where, *, values=True):
    for name in expected:
        if name == "returned operands":  # in place of a view of all of it, the operand itself will do
            assert got[name] >= expected[name], f"{name} of {where}"
        elif name in ("other results", "forms"):
            assert got[name] == expected[name], f"{name} of {where}"
        elif values:
            torch.testing.assert_close(
                got[name],
                expected[name],
                equal_nan=True,
                rtol=1e-5,
                atol=1e-6,
                msg=lambda message, name=name: f"{name} of {where}: {message}",
            )
