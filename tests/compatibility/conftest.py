"""`old` is a listed release and `new` the working tree, each in a process of the test's own."""

from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.compatibility.checks", "tests.compatibility.shards")

from tests.compatibility import actions, kinds  # noqa: E402
from tests.compatibility.sides import RELEASES, ROOT, WORKING_TREE, Side  # noqa: E402


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    """The venv of a release."""
    return ROOT / f".venv-release-{request.param}"


@pytest.fixture
def old(release):
    with Side(release) as side:
        yield side


@pytest.fixture
def new():
    with Side(WORKING_TREE) as side:
        yield side


@pytest.fixture(params=["old-client", "new-client"])
def pair(request, old, new):
    """The clients' side and the shards' side."""
    return (old, new) if request.param == "old-client" else (new, old)


@pytest.fixture(scope="session")
def written(release):
    """The items that the release makes in-process of `write` from 0 and from 1000."""
    with Side(release) as side:
        assert Path(side.run(getattr, side.rm, "__file__")).is_relative_to(release)
        buffers = side.run(actions.in_process, kinds.ROOMY)
        for start in (0, 1000):
            buffers.each(actions.write, start)
        return buffers.each(actions.scan)
