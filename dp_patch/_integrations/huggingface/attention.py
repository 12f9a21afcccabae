"""Inside exact calls, the attention functions that are registered with transformers count as declared rowwise."""

import functools
from types import ModuleType
from typing import Any

from torch import Tensor

from dp_patch._common.arguments import Arguments
from dp_patch._exact.entries import run_whole
from dp_patch._exact.rowwise import rowwise
from dp_patch._integrations import for_exact_calls
from dp_patch._patching import AnyFunction, Patches


def apply(package: ModuleType, patches: Patches) -> None:
    registry = getattr(package, "ALL_ATTENTION_FUNCTIONS", {})  # from 4.48 on, and at first a plain dict
    tables = [registry] if isinstance(registry, dict) else [registry._global_mapping, registry._local_mapping]
    for_exact_calls.append(functools.partial(_declare_all, tables))
    patches.on_undo(for_exact_calls.clear)


def _declare_all(tables: list[dict[str, AnyFunction]], patches: Patches) -> None:
    for table in tables:
        for name, function in list(table.items()):
            if name == "sdpa" and getattr(function, "__module__", None) == "transformers.integrations.sdpa_attention":
                continue  # its operators have rules, which also share out a single sample
            declared = functools.partial(_attend, name, function)
            patches.on_undo(functools.partial(_restore, table, name, declared, function))
            table[name] = declared


def _restore(table: dict[str, AnyFunction], name: str, declared: AnyFunction, function: AnyFunction) -> None:
    if table.get(name) is declared:  # or the program has registered another since
        table[name] = function


def _attend(name: str, function: AnyFunction, /, *args: Any, **kwargs: Any) -> Any:
    mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
    # FlexAttention's block mask and the bounds of packed sequences go by positions in the whole batch.
    if not isinstance(mask, Tensor | None) or kwargs.get("cu_seq_lens_q") is not None:
        return run_whole(name, function, Arguments(args, kwargs), code=function)
    return rowwise(function)(*args, **kwargs)
