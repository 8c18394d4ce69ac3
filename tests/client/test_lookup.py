"""Looking host names up."""

import threading

from replaymesh.transport.addresses import Lookup


def test_a_name_is_found_though_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = threading.Event()
    assert "127.0.0.1" in Lookup("localhost", done.set).addresses and done.is_set()
