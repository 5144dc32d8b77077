import functools

import pytest


@pytest.fixture(autouse=True)
def seeded_torch():
    pytest.importorskip("torch").manual_seed(0)


@pytest.fixture
def from_torch(transport):
    return functools.partial(pytest.importorskip("jaxops.torch").from_torch, transport=transport)


@pytest.fixture
def from_module(transport):
    convert = pytest.importorskip("jaxops.torch").from_torch_module
    return functools.partial(convert, transport=transport)
