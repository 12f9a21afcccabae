"""What the core offers to integrations and to the command line, beyond the public API."""

from dp_patch._cache import deliver_gradients, keep_journals
from dp_patch._replicas.running import RunningReplica, current_replica
from dp_patch._report import Report, report_of
from dp_patch._state.batch import Batch
from dp_patch._state.declarations import provide_rules
from dp_patch._state.rules import RULES, SCRATCH, Rule
from dp_patch._state.values import map_tensors, weighted_mean

__all__ = [
    "RULES",
    "SCRATCH",
    "Batch",
    "Report",
    "Rule",
    "RunningReplica",
    "current_replica",
    "deliver_gradients",
    "keep_journals",
    "map_tensors",
    "provide_rules",
    "report_of",
    "weighted_mean",
]
