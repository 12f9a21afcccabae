"""Giving each replica the source's attributes, hooks and children, as they are when the call starts."""

from dp_patch._replicas.replica_set import ReplicaSet


def mirror_source(replica_set: ReplicaSet) -> None:
    with replica_set.locked():
        for replica in replica_set.replicas:
            replica.mirror(replica_set.snapshot, replica_set.sources)
