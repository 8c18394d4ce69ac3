"""The public surface changes only on purpose."""

from tests.release import surface


def test_the_surface_is_the_pinned_one():
    pinned, present = (set(t.splitlines()) for t in (surface.PINNED.read_text(), surface.render()))
    lost, added = sorted(pinned - present), sorted(present - pinned)
    assert not lost, "users depend on these; if they only gained something, run `make surface`"
    assert not added, "make these private, or promise them for ever with `make surface`"
