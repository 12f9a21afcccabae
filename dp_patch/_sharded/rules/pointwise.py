"""Operators in which each element of the result depends on the matching element of each operand, with broadcasting."""

from typing import Any

from torch import Tensor

from dp_patch._sharded import geometry
from dp_patch._sharded.operation import Key, NoRule, Operation, PerPart, Sharing
from dp_patch._sharded.parts import Parts
from dp_patch._sharded.table import broadcast, define, rule
from dp_patch._sharded.tensor import Sharded, from_parts, parts_of, wrap

_UNARY = (
    "abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh bitwise_not "
    "ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 fix floor frac frexp i0 isfinite isinf isnan "
    "isneginf isposinf isreal lgamma log log10 log1p log2 logical_not logit mvlgamma nan_to_num neg negative "
    "polygamma positive rad2deg reciprocal round rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt square tan tanh "
    "trunc zero fill clone"
)
_ACTIVATIONS = (
    "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu silu "
    "softplus softshrink softsign tanhshrink threshold"
)
_SPECIAL = "digamma entr erf erfc erfcx erfinv exp2 expit expm1 gammaln i0 i0e i1 i1e log1p log_ndtr logit ndtr ndtri"
_ARITHMETIC = (
    "add addcdiv addcmul arctan2 atan2 clamp clamp_max clamp_min clip complex copysign div divide float_power "
    "floor_divide fmax fmin fmod gcd heaviside hypot lcm ldexp lerp logaddexp logaddexp2 masked_fill maximum minimum "
    "mul multiply nextafter polar pow remainder rsub sub subtract true_divide xlogy special.xlogy special.xlog1py"
)
_LOGIC = (
    "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor eq ge greater greater_equal gt isclose "
    "le less less_equal logical_and logical_not logical_or logical_xor lt ne not_equal"
)
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_PARAMETERS = (
    "input * other alpha value rounding_mode min max exponent end weight mask tensor1 tensor2 nan posinf neginf eps "
    "decimals approximate beta threshold lambd negative_slope rtol atol equal_nan memory_format condition"
)


def pointwise(operation: Operation) -> Any:
    leader = next((value for value in (*operation.args, *operation.kwargs.values()) if isinstance(value, Tensor)), None)
    sharing = _keep_split(operation) or _align(operation)
    results = operation.each(sharing.partition)
    first = parts_of(leader)
    if first is None or operation.target is not None or not isinstance(results[0], Tensor):
        return operation.assemble(results, sharing)
    if results[0] is first.tensors[0]:  # as from a conversion to the dtype that it has
        return leader
    if len(results) < sharing.partition.total or "memory_format" in operation.kwargs:
        return from_parts(results, *sharing)
    # Parts of one row do not show where their axis lies in memory. torch follows the first operand.
    parts = Parts.of(results, *sharing)
    if parts.shape == first.shape and 0 not in first.strides:
        parts.strides = geometry.without_gaps(first.shape, first.strides)
    return wrap(parts)


def _align(operation: Operation) -> Sharing:
    arguments: list[tuple[Key, object]] = [*enumerate(operation.args), *operation.kwargs.items()]
    ranks: dict[Key, int] = {key: value.ndim for key, value in arguments if isinstance(value, Tensor)}
    ndim = max(ranks.values())
    return operation.align({key: broadcast(rank, ndim) for key, rank in ranks.items()}, broadcasts=True)


def _keep_split(operation: Operation) -> Sharing | None:
    """:func:`_align` in fewer steps, where the spread operands are split alike and the plain ones have no rows."""
    args, lead, plain = operation.args, None, []
    for position, value in enumerate(args):
        if type(value) is Sharded:
            own = value._parts
            lead = lead or own
            if own.partition is not lead.partition or own.axis != lead.axis or len(own.shape) != len(lead.shape):
                return None
        elif isinstance(value, Tensor):
            plain.append(position)
    if (
        lead is None
        or operation.target is not None
        or any(isinstance(own, Tensor) for own in operation.kwargs.values())
    ):
        return None
    ndim = len(lead.shape)
    for position in plain:
        shape = args[position].shape
        if len(shape) > ndim or (len(shape) >= ndim - lead.axis and shape[lead.axis - ndim] != 1):
            return None
    for position in plain:
        args[position] = operation.copies(args[position], lead.partition)
    operation.args = [PerPart(value._parts.use()) if type(value) is Sharded else value for value in args]
    return Sharing(lead.axis, lead.partition)


define(f"{_UNARY} {_ACTIVATIONS} {_ARITHMETIC} {_LOGIC}", _PARAMETERS, pointwise, in_place=True)
define(" ".join(f"special.{name}" for name in _SPECIAL.split()), _PARAMETERS, pointwise)
define("__abs__ __neg__ __pos__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__", _PARAMETERS, pointwise)
define(" ".join(f"Tensor.__{name}__ Tensor.__r{name}__" for name in _OPERATORS.split()), _PARAMETERS, pointwise)
define(" ".join(f"Tensor.__i{name}__" for name in _OPERATORS.split()), _PARAMETERS, pointwise, writes=(0,))
define("Tensor.copy_", "input src non_blocking * other", pointwise, writes=(0,))


@rule("where", _PARAMETERS)
def _where(operation: Operation) -> Any:
    if len(operation.args) + len(operation.kwargs) < 3:  # the indices where it is true
        raise NoRule
    return pointwise(operation)
