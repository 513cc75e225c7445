import pytest


@pytest.fixture(autouse=True)
def fork_server(ranks):
    """A process has one, and whoever starts it chooses what it imports. The other tests need the pools' choice."""
    ranks()
