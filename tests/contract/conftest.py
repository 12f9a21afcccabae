"""A warning that a test does not expect fails it."""

import warnings

import pytest

import dp_patch


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    with warnings.catch_warnings():
        warnings.simplefilter("error", dp_patch.DataParallelWarning)
        return (yield)
