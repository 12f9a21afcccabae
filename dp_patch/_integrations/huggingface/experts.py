"""transformers' own grouped product, which its mixtures of experts call on GPUs that lack torch's, such as the T4."""

from types import ModuleType

import torch

from dp_patch._patching import Patches
from dp_patch._sharded.rules.products import grouped_product
from dp_patch._sharded.table import RULES, rule_for


def apply(package: ModuleType, patches: Patches) -> None:
    if operator := getattr(torch.ops.transformers, "grouped_mm_fallback", None):
        RULES[operator] = rule_for(operator, "input weight offs", grouped_product, {"is_costly": True})
        patches.on_undo(lambda: RULES.pop(operator, None))
