import contextlib
import warnings

import pytest

import replaymesh as rm

pytest.register_assert_rewrite("tests.network.checks", "tests.network.data")

from tests.network.rig import Rig  # noqa: E402


@pytest.fixture
def new_rig():
    """Takes the arguments of `Rig`. A `DataWarning` fails the test, also in its other processes."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("error", rm.DataWarning)

        def new(*arguments, **keywords):
            rig = stack.enter_context(Rig(*arguments, **keywords))
            stack.callback(_print_logs, rig)
            return rig

        yield new


def _print_logs(rig):
    """pytest shows them beside a failure."""
    for ordinal, shard in enumerate(rig.shards):
        print(f"--- shard {ordinal}\n{shard.log_path.read_text()[-2000:]}")
