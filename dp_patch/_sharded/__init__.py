"""The tensor whose rows lie on several devices, and how operators run on it."""

from dp_patch._sharded import dispatch, gradients, native, rules  # noqa: F401  # importing them fills the tables
