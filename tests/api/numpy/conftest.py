import pytest


@pytest.fixture(autouse=True)
def with_either_methods(either_methods):
    pass
