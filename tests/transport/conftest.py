"""These tests use small models, so buckets are made small too."""

import pytest

from dp_patch._transport import channel, packing, streams


@pytest.fixture
def small_buckets(monkeypatch):
    """A few kilobytes of weights travel in several buckets and pieces, and are worth keeping."""
    monkeypatch.setattr(packing, "ONE_BUCKET_BYTES", 1 << 11)
    monkeypatch.setattr(streams, "PIECE_BYTES", 1 << 10)
    monkeypatch.setattr(channel, "LEAST_BYTES_KEPT", 1 << 11)
    packing.buckets_of.cache_clear()
    yield
    packing.buckets_of.cache_clear()
