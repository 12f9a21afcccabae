"""Operators that draw random numbers. One that is given a generator has no rule, and draws one device's numbers."""

from typing import Any

from torch import Generator

from dp_patch._sharded.operation import NoRule, Operation
from dp_patch._sharded.rules.along_dim import along
from dp_patch._sharded.rules.conversions import like
from dp_patch._sharded.rules.pointwise import pointwise
from dp_patch._sharded.table import all_but, leading, rule
from dp_patch._sharded.tensor import meta_like


def _draws(operation: Operation, condition: Any = True) -> Operation:
    if operation.kwargs.pop("generator", None) is not None or any(
        isinstance(value, Generator) for value in operation.args
    ):
        raise NoRule
    operation.draws = bool(condition)
    return operation


def _drops(operation: Operation) -> Operation:
    return _draws(operation, operation.get("p") and operation.get("training", operation.get("train")))


@rule("dropout alpha_dropout", "input p train", in_place=True)
def _dropout(operation: Operation) -> Any:
    return pointwise(_drops(operation))


@rule("F.dropout1d F.dropout2d F.dropout3d F.feature_alpha_dropout")
def _channel_dropout(operation: Operation) -> Any:
    if _drops(operation).draws:
        return operation.share({0: leading(operation.get(0).ndim, 1)})
    operation.function(meta_like(operation.get(0)), **operation.kwargs)  # for its errors
    return operation.get(0)


@rule("F.rrelu")
def _rrelu(operation: Operation) -> Any:
    return pointwise(_draws(operation, operation.get("training")))


@rule("rand_like randn_like randint_like", "input * low high dtype device layout requires_grad memory_format generator")
def _like(operation: Operation) -> Any:
    return like(_draws(operation))


@rule(
    "uniform_ normal_ bernoulli_ exponential_ log_normal_ geometric_ cauchy_ random_",
    "input * to mean std p lambd median sigma generator",
    writes=(0,),
)
@rule("bernoulli poisson torch.normal binomial _standard_gamma", "input * p mean std generator")
def _elementwise(operation: Operation) -> Any:
    return pointwise(_draws(operation))


@rule("multinomial", "input num_samples replacement * generator")
@rule("_sample_dirichlet", "input * generator")
def _each_row(operation: Operation) -> Any:
    return _draws(operation).share({0: all_but(operation.get(0).ndim, -1)})


@rule("F.gumbel_softmax")
def _gumbel_softmax(operation: Operation) -> Any:
    return along(_draws(operation))


@rule(
    " ".join(f"F.fractional_max_pool{kind}" for kind in ("2d", "3d", "2d_with_indices", "3d_with_indices")),
    "input * kernel_size output_size output_ratio return_indices _random_samples",
)
def _fractional_pool(operation: Operation) -> Any:
    ndim = operation.get(0).ndim
    if ndim != (4 if "2d" in operation.function.__name__ else 5):
        raise NoRule
    return _draws(operation).share({0: leading(ndim, 1), "_random_samples": (0, None, None)})
