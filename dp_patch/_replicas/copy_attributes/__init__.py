"""From the source to the replicas: the attributes, buffers and hooks that they cannot simply share."""

from collections.abc import Callable

import torch

from dp_patch import _torch
from dp_patch._replicas.copy_attributes.sender import AttributeSender
from dp_patch._replicas.replica_set import ReplicaSet, SentValue


def copy_attributes(replica_set: ReplicaSet) -> None:
    if replica_set.snapshot.can_share_everything():
        return
    with replica_set.locked(), _torch.outside_inference_mode(grad=replica_set.transport.differentiable):
        AttributeSender(replica_set).send_all()


def copy_again(replica_set: ReplicaSet, wanted: Callable[[SentValue], bool]) -> bool:
    """For replicas that were made before their batch was known, or that run again. Whether there was any."""
    if not any(map(wanted, (*replica_set.attributes.values(), *replica_set.buffers.values()))):
        return False
    with replica_set.locked(), _torch.outside_inference_mode(grad=torch.is_grad_enabled()):
        AttributeSender(replica_set).send_again(wanted)
    return True
