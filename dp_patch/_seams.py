"""What the core offers to integrations and to the command line, beyond the public API."""

from dp_patch._cache import deliver_gradients, keep_journals
from dp_patch._replicas.running import RunningReplica, current_replica
from dp_patch._report import report_of
from dp_patch._state.batch import Batch
from dp_patch._state.declarations import provide_rules
from dp_patch._state.rules import RULES, Rule
from dp_patch._state.values import weighted_mean
from dp_patch._torch import (
    BUFFERS,
    CALL_OVERRIDE,
    CHILDREN,
    REPLICATE,
    call_without_override,
    is_checkpointing,
    version,
)
from dp_patch._warnings import Site, warn_once

__all__ = [
    "BUFFERS",
    "CALL_OVERRIDE",
    "CHILDREN",
    "REPLICATE",
    "RULES",
    "Batch",
    "Rule",
    "RunningReplica",
    "Site",
    "call_without_override",
    "current_replica",
    "deliver_gradients",
    "is_checkpointing",
    "keep_journals",
    "provide_rules",
    "report_of",
    "version",
    "warn_once",
    "weighted_mean",
]
