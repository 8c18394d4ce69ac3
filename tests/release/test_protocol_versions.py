"""A client and a shard that speak different versions of the protocol both say so."""

import pytest

import replaymesh as rm
from replaymesh.protocol import wire


def test_both_sides_name_both_versions(monkeypatch, capfd):
    old, new = wire.VERSION, wire.VERSION + 1
    with rm.serve([rm.Table(capacity=10)]) as server, server.connect() as earlier:
        earlier.add({"x": 1})
        earlier.flush()
        with monkeypatch.context() as upgrade:
            upgrade.setattr(wire, "VERSION", new)
            with pytest.raises(rm.ProtocolError, match=f"speaks version {old} .* version {new}: "):
                server.connect()
        assert len(earlier) == 1
    shards_log = capfd.readouterr().err
    assert f"other side speaks version {new}" in shards_log and f"side version {old}" in shards_log
