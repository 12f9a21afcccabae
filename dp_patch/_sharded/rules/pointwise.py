"""Operators in which each element of the result depends on the matching element of each operand, with broadcasting."""

from typing import Any

from torch import Tensor

from dp_patch._sharded import geometry
from dp_patch._sharded.operands import Operand
from dp_patch._sharded.operation import Operation
from dp_patch._sharded.parts import Parts
from dp_patch._sharded.plans import Assemble, OperatorCall, Plan, row_by_row
from dp_patch._sharded.table import broadcast, define
from dp_patch._sharded.tensor import wrap

_UNARY = (
    "abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh bitwise_not "
    "ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 fix floor frac frexp i0 isfinite isinf isnan "
    "isneginf isposinf isreal lgamma log log10 log1p log2 logical_not logit mvlgamma nan_to_num neg negative "
    "polygamma positive rad2deg reciprocal round rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt square tan tanh "
    "trunc fill"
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
    "decimals approximate beta threshold lambd negative_slope rtol atol equal_nan memory_format"
)


def pointwise(operation: Operation) -> Plan:
    operands = {key: value for key, value in operation.arguments() if type(value) is Operand}
    ndim = max((operand.ndim for operand in operands.values()), default=0)
    axes = {key: broadcast(operand.ndim, ndim) for key, operand in operands.items()}
    sharing = operation.align(axes, broadcasts=True)
    leader = operation.operands[0].layout
    has_single_rows = len(sharing.partition.sizes) == sharing.partition.total
    has_given_strides = operation.target or "memory_format" in operation.kwargs
    if not has_single_rows or has_given_strides or leader is None or 0 in leader.strides:
        return operation.assembled(sharing)
    assemble = Assemble(*sharing)

    def finish(results: list[Any], call: OperatorCall) -> Any:
        """Parts of one row do not show where their axis lies in memory. torch follows the first operand."""
        if isinstance(results[0], Tensor):
            layout = geometry.layout_of_parts(results, *sharing)
            if layout.shape == leader.shape:
                strides = geometry.without_gaps(leader.shape, leader.strides)
                return wrap(Parts(results, geometry.layout_of(layout.shape, strides, layout.dtype, *sharing)))
        return assemble(results, call)

    return operation.on_parts(sharing.partition, row_by_row(finish, assemble.row_axes))


define(f"{_UNARY} {_ACTIVATIONS} {_ARITHMETIC} {_LOGIC}", _PARAMETERS, pointwise, in_place=True)
define(" ".join(f"special.{name}" for name in _SPECIAL.split()), _PARAMETERS, pointwise)
define("__abs__ __neg__ __pos__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__", _PARAMETERS, pointwise)
define(" ".join(f"Tensor.__{name}__ Tensor.__r{name}__" for name in _OPERATORS.split()), _PARAMETERS, pointwise)
define(" ".join(f"Tensor.__i{name}__" for name in _OPERATORS.split()), _PARAMETERS, pointwise, writes=(0,))
define("clone", _PARAMETERS, pointwise, is_blank=True)
define("zero_", _PARAMETERS, pointwise, writes=(0,))
define("Tensor.copy_", "input src non_blocking * other", pointwise, writes=(0,))
