"""Attributes that replicas only get a copy of. Writes to those are lost, which the user must hear about."""

from dp_patch._common.warnings import warn_guess
from dp_patch._replicas.replica_set import ReplicaSet, SentValue
from dp_patch._replicas.tracker import Key

_LARGE_MOVE = 16 * 2**20


def review(replica_set: ReplicaSet, key: Key, sent: SentValue, replicas: int) -> None:
    """Record an attribute that no replica assigned, and warn if its copies were written to or are costly."""
    if sent.refers:
        replica_set.note(key, "follow", "refers to the model, so each replica gets its own", keep_earlier=True)
    elif sent.is_moved:
        replica_set.note(key, "move", "names device 0, so it is moved on every call", keep_earlier=True)
    if any(detector.changed() for detector in sent.copies):
        _report_lost_write(replica_set, key)
    if replicas > 1 and not sent.rule.declared:
        _review_moved(replica_set, key, sent)


def _report_lost_write(replica_set: ReplicaSet, key: Key) -> None:
    replica_set.note(key, "follow", "refers to the model and is copied; writes to the copy were lost")
    problem = "refers to the model, so each replica gets a translated copy of it, and a write to that copy was lost"
    if key[1].isidentifier():
        warn_guess(
            replica_set.site(key), problem, replica_set.site(key).advice("runs no layer in the forward", '"stock"')
        )
    else:  # a hook, which has no name to declare
        warn_guess(replica_set.site(key), problem, 'Keep what it writes in an attribute declared "local" or "stock".')


def _review_moved(replica_set: ReplicaSet, key: Key, sent: SentValue) -> None:
    stock = replica_set.site(key).advice("is only read, and your code moves what it needs", '"stock"')
    if sent.moved and sent.moved.changed():
        replica_set.note(key, "move", "moved on every call; only device 0's in-place writes are kept")
        problem = 'is moved to each device and was written in place there. Rule "auto" keeps only device 0\'s writes'
        total = 'If the forward adds a sum over its rows to it, declare it "sum".'
        warn_guess(replica_set.site(key), problem, f"{total} {stock}")
    if (size := sent.moved_bytes) > _LARGE_MOVE:
        problem = f'is a plain tensor of {size >> 20} MB, which rule "auto" moves to every device on each call'
        warn_guess(replica_set.site(key), problem, stock)
