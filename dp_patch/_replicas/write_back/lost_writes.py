"""Attributes that replicas only get a copy of. Writes to those are lost, which the user must hear about."""

from dp_patch._common.warnings import warn_guess
from dp_patch._replicas.replica_set import Context, Given
from dp_patch._replicas.tracker import Key

_LARGE_MOVE = 16 * 2**20


def review(context: Context, key: Key, given: Given, replicas: int) -> None:
    """Record an attribute that no replica assigned, and warn if its copies were written to or are costly."""
    if given.refers:
        context.note(key, "follow", "refers to the model, so each replica gets its own", keep_earlier=True)
    elif given.is_moved:
        context.note(key, "move", "names device 0, so it is moved on every call", keep_earlier=True)
    if any(stamp.changed() for stamp in given.copies):
        _report_lost_write(context, key)
    if replicas > 1 and not given.rule.declared:
        _review_moved(context, key, given)


def _report_lost_write(context: Context, key: Key) -> None:
    context.note(key, "follow", "refers to the model and is copied; writes to the copy were lost")
    problem = "refers to the model, so each replica gets a translated copy of it, and a write to that copy was lost"
    if key[1].isidentifier():
        warn_guess(context.site(key), problem, context.site(key).advice("runs no layer in the forward", '"stock"'))
    else:  # a hook, which has no name to declare
        warn_guess(context.site(key), problem, 'Keep what it writes in an attribute declared "local" or "stock".')


def _review_moved(context: Context, key: Key, given: Given) -> None:
    stock = context.site(key).advice("is only read, and your code moves what it needs", '"stock"')
    if given.moved and given.moved.changed():
        context.note(key, "move", "moved on every call; only device 0's in-place writes are kept")
        problem = 'is moved to each device and was written in place there. Rule "auto" keeps only device 0\'s writes'
        total = 'If the forward adds a sum over its rows to it, declare it "sum".'
        warn_guess(context.site(key), problem, f"{total} {stock}")
    if (size := given.moved_bytes) > _LARGE_MOVE:
        problem = f'is a plain tensor of {size >> 20} MB, which rule "auto" moves to every device on each call'
        warn_guess(context.site(key), problem, stock)
