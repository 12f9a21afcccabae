"""Attention, which torch hands over as single functions."""

from typing import Any

from dp_patch._sharded.operation import EVERYWHERE, Axes, Key, Operation
from dp_patch._sharded.plans import Assemble, NoRule, OperatorCall, Plan, Sharing, row_by_row
from dp_patch._sharded.table import ndim_of, rule


@rule(
    "F.scaled_dot_product_attention", "query key value attn_mask dropout_p is_causal * scale enable_gqa", is_costly=True
)
def _scaled_dot_product(operation: Operation) -> Plan:
    ranks = {key: ndim_of(operation.get(key)) for key in ("query", "key", "value", "attn_mask")}
    batch = max(ranks.values()) - 2
    operation.terms = 2 * operation.get("key").shape[-2]
    operation.draws = bool(operation.get("dropout_p"))
    leading: list[int | None] = list(range(batch))
    if operation.get("enable_gqa") and leading:
        leading[-1] = None  # query heads are paired with key heads by their numbers
    axes: dict[Key, Axes] = {key: [*leading, None, None][batch + 2 - rank :] for key, rank in ranks.items()}
    return operation.share(axes, broadcasts=True)


_WEIGHTS = (
    "in_proj_weight in_proj_bias bias_k bias_v out_proj_weight out_proj_bias q_proj_weight k_proj_weight v_proj_weight"
)


@rule("F.multi_head_attention_forward", is_costly=True, autocasts=True)
def _multi_head(operation: Operation) -> Plan:
    """Its operands are time first. A mask with three axes has the heads of each sample in a row."""
    query = operation.get("query")
    mask = operation.get("attn_mask")
    operation.terms = 4 * query.shape[-1] + 2 * operation.get("key").shape[0]
    operation.draws = bool(operation.get("training") and operation.get("dropout_p"))
    if query.ndim != 3:
        raise NoRule
    axes: dict[Key, Axes] = dict.fromkeys(("query", "key", "value"), (None, 1, None))
    sharing = operation.align(axes | {"key_padding_mask": (1, None)} | dict.fromkeys(_WEIGHTS.split(), EVERYWHERE))
    partition = sharing.partition
    if ndim_of(mask) == 3:
        by_head = partition.resized(partition.total * operation.get("num_heads"))
        assert by_head is not None
        operation.set("attn_mask", operation.distribute(mask, (0, None, None), Sharing(0, by_head)))
    elif mask is not None:
        operation.set("attn_mask", operation.copies(mask, partition))

    def finish(results: list[Any], call: OperatorCall) -> Any:
        outputs, weights = zip(*results, strict=True)
        return Assemble(*sharing)(outputs, call), Assemble(0, partition)(weights, call)

    return operation.on_parts(partition, row_by_row(finish, (1, 0)))
