"""What a run does to torch's operators: dropout drops nothing, and float64 spreads to the tensors that it meets."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from dp_patch import _torch
from dp_patch._common.arguments import map_arguments
from dp_patch._common.snapshot import Generators


class WithoutDropout(_torch.DispatchMode):  # type: ignore[misc]
    """For one thread. Dropout keeps every entry, still scales it, and leaves the generators where they were.

    Args:
        in_float64: casts do not leave float64, and an operator that fails is tried again with all operands in it.
            The model may have made some in another type.
        undo: gains the restoring of each generator that the model passes to an operator.
    """

    def __init__(self, devices: Sequence[torch.device], in_float64: bool, undo: ExitStack) -> None:
        super().__init__()
        self._devices = devices
        self._in_float64 = in_float64
        self._undo = undo
        self._last_coins: tuple[Tensor, Generators] | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if generator := kwargs.get("generator"):
            self._undo.callback(generator.set_state, generator.get_state())
        with _torch.natively():  # function modes have seen this call already, or must not see it
            try:
                return self._run(operator, list(args), kwargs)
            except RuntimeError as error:
                if not self._in_float64 or _torch.is_out_of_memory(error):
                    raise
            # A converted copy would not get a write, so an operator that writes keeps the type of its target.
            dtype = args[0].dtype if "self" in _torch.arguments_of(operator)[1] else torch.float64
            args, kwargs = map_arguments(lambda own: own.to(dtype) if own.is_floating_point() else own, (args, kwargs))
            return operator(*args, **kwargs)

    def _run(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = operator.__name__
        # A cast to a narrow type would bring back rounding that the weights' last digits do not stir up.
        # Autograd's own casts, which give a gradient its tensor's type, have to stay.
        is_forward = torch.is_grad_enabled() or _torch.current_backward() < 0
        is_cast = self._in_float64 and is_forward and name == "_to_copy.default" and args[0].dtype is torch.float64
        if is_cast and kwargs.get("dtype") in (torch.float32, torch.float16, torch.bfloat16):
            kwargs["dtype"] = torch.float64
        if name == "native_dropout.default" and args[2]:
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        if name.endswith(("dropout.default", "dropout_.default")) and not name.startswith("native"):
            with self:  # in inference mode, where autograd has not taken it apart
                return operator.decompose(*args, **kwargs)
        if "dropout_p" in (names := _torch.arguments_of(operator)[0][: len(args)]):  # an attention kernel
            args[names.index("dropout_p")] = 0.0

        # Every other dropout tosses coins, and at once divides them by their probability. A mask of the model's own
        # is not divided, and must stay: all ones could blank the result.
        last_coins = self._last_coins
        self._last_coins = None
        if name == "bernoulli_.float":
            self._last_coins = args[0], Generators(*self._devices)
        elif last_coins and name.startswith("div_.") and args[0] is last_coins[0]:
            args[0].fill_(1)
            last_coins[1].restore()
        return operator(*args, **kwargs)
