"""Watching and varying how a run rounds, to tell rounding from a fault."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._common.arguments import map_arguments, tensors_among
from dp_patch._verify.values import TOLERANCES

# The operators that add many terms. The order of these, and so the rounding, depends on how the batch is divided.
_ADDS_UP = re.compile(
    r"mm_?$|mv|dot|conv(?!ert)|linear|sum|mean|norm(?!al)|(^|_)(var|std)|softmax|attention|rnn|lstm|gru|_loss|dist"
    r"|avg_pool|fft|embedding_(bag|dense)|(index|scatter)_(add|reduce)|grid_sampl|linalg"
)
# In units of the last place. Kernels add narrow types up in float32, so these are rounded only once.
_NUDGES = {torch.float64: 256, torch.float32: 4, torch.float16: 0.5, torch.bfloat16: 0.5}
_PATTERN_LENGTH = 4099  # a prime, so that no two rows are nudged alike


class Nudge(NamedTuple):
    """A change of all sums in their last digits. The opposite strength makes the opposite change."""

    seed: int
    strength: float


class Arithmetic:
    """How one run computes.

    Attributes:
        is_wide: the model and its arguments are converted to float64.
        uses_tf32: products of float32 have only as many digits as float16.
        dtypes: of all that the run has computed from floating-point numbers.
    """

    def __init__(self, *, is_wide: bool = False, uses_tf32: bool = False, nudge: Nudge | None = None) -> None:
        self.is_wide, self.uses_tf32, self.nudge = is_wide, uses_tf32, nudge
        self.dtypes: set[torch.dtype] = set()
        if nudge:
            generator = torch.Generator().manual_seed(nudge.seed)
            patterns = torch.randn(3, _PATTERN_LENGTH, generator=generator, dtype=torch.float32, device="cpu")
            self._patterns = (patterns * nudge.strength).unbind()  # for two operands and the result

    @property
    def precision(self) -> torch.dtype:
        """The coarsest dtype in the run."""
        return max(
            map(self._digits_of, self.dtypes & TOLERANCES.keys()), key=TOLERANCES.__getitem__, default=torch.float64
        )

    def in_thread(self) -> Any:
        return _Operators(self)

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self._run(operator, args, kwargs)
        except RuntimeError as error:
            if not self.is_wide or _torch.is_out_of_memory(error):
                raise
        # A tensor that the model has made or cast meets one of float64, or the kernel lacks float64.
        names, written = _torch.arguments_of(operator)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if targets := {tensor.dtype for tensor in tensors_among(list(map(given.get, written))) if _is_floating(tensor)}:
            (dtype,) = targets  # a converted copy would not get the write
            return self._run(operator, *_converted((args, kwargs), dtype))
        try:
            return self._run(operator, *_converted((args, kwargs), torch.float64))
        except RuntimeError:
            return _converted(self._run(operator, *_converted((args, kwargs), torch.float32)), torch.float64)

    def _run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_nudged = self.nudge is not None and _ADDS_UP.search(operator.__name__.partition(".")[0]) is not None
        result = operator(*self._with_nudged_operands(operator, args) if is_nudged else args, **kwargs)
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and not first.is_meta and any(map(_is_floating, args)):
            self.dtypes.add(first.dtype)
            if is_nudged and _can_be_nudged(first):
                first.copy_(self._nudged(first, self._patterns[-1]))
        return result

    def _with_nudged_operands(self, operator: Any, args: Sequence[Any]) -> list[Any]:
        """A sum that was rounded is the exact sum of slightly other terms. That shows when these cancel."""
        names, written = _torch.arguments_of(operator)
        args, patterns = list(args), list(self._patterns[:-1])
        for position, (name, value) in enumerate(zip(names, args, strict=False)):
            # Batch norm does not declare that it writes to its statistics.
            if patterns and name not in written and not name.startswith("running") and _can_be_nudged(value):
                args[position] = torch.empty_like(value).copy_(self._nudged(value, patterns.pop()))
        return args

    def _nudged(self, tensor: Tensor, pattern: Tensor) -> Tensor:
        digits, count = self._digits_of(tensor.dtype), tensor.numel()
        shares = tensor.new_empty(_PATTERN_LENGTH, dtype=torch.promote_types(tensor.dtype, torch.float32))
        factors = shares.copy_(pattern).mul_(torch.finfo(digits).eps * _NUDGES[digits]).add_(1)
        return factors.repeat(math.ceil(count / _PATTERN_LENGTH))[:count].view(tensor.shape).mul_(tensor)

    def _digits_of(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float16 if self.uses_tf32 and dtype is torch.float32 else dtype


class _Operators(_torch.DispatchMode):  # type: ignore[misc]
    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._arithmetic = arithmetic

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with _torch.natively():  # function modes have seen this call already, or must not see it
            return self._arithmetic.run(operator, args, kwargs or {})


def widened(model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Convert a copy of the model, and its arguments, to float64."""
    with _torch.outside_inference_mode(grad=True):
        args, kwargs = _converted((args, kwargs), torch.float64)
        return nn.Module.double(model), args, kwargs


def _converted(value: Any, dtype: torch.dtype) -> Any:
    return map_arguments(lambda tensor: tensor.to(dtype) if _is_floating(tensor) else tensor, value, in_objects=True)


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in TOLERANCES


def _can_be_nudged(value: Any) -> bool:
    """Whole numbers add up exactly in any order. They are masks and counts, which a nudge would spoil."""
    if not _is_floating(value) or value.layout is not torch.strided or value.is_nested or value.is_meta:
        return False
    limit = 1 / torch.finfo(value.dtype).eps  # beyond which all numbers are whole
    return not torch.equal(value, value.round().clamp_(-limit, limit))
