import pytest

from .making import train_a_coin_tosser


@pytest.fixture(scope="session")
def tosser(twin, tmp_path_factory):
    return train_a_coin_tosser(twin, tmp_path_factory.mktemp("tosser"))
