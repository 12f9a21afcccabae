"""How each family of operators runs on parts. A missing rule costs time; a wrong one is the only way to be wrong."""

from dp_patch._sharded.rules import (  # noqa: F401
    along_dim,
    attention,
    conversions,
    indexing,
    joining,
    losses,
    normalization,
    pointwise,
    products,
    queries,
    random,
    recurrent,
    reductions,
    spatial,
    views,
)
