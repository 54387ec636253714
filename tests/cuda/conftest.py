import pytest

from . import support


@pytest.fixture(scope="module")
def device():
    """The GPU, or else the emulator. Only the emulator gives counters, and otherwise this is None."""
    with support.gpu() as found:
        yield found


@pytest.fixture
def counters(device):
    if device is None:
        pytest.skip("this needs the emulator's counters, and a real GPU is present")
    device.reset()
    yield device
    device.most_blocks = device.refuses_launches = 0
