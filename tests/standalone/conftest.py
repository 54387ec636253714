import pytest

from .support import build, save_models


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with recurrent.so and counter.so."""
    return save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def driver(models):
    return build("driver.c", models / "driver", models / "recurrent.so")
