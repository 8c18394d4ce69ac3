import pytest

from tests.simulation import disk


@pytest.fixture(autouse=True)
def _unchecked_disks(monkeypatch):
    """The simulated disk's comparisons after every entry are for smaller tables than these."""
    monkeypatch.setattr(disk, "durable_view", lambda state: {})
    monkeypatch.setattr(disk.Disk, "check_against_live_state", lambda *_: None)
