"""A lower `memory` restarts shards with storage only once that evicts nothing."""

import pytest

from replaymesh_operator import names
from replaymesh_operator.memory import with_safe_memory
from tests.operator.objects import observed, pod, spec
from tests.operator.test_children import children
from tests.operator.test_membership import holding

STORAGE = {"size": "1Gi"}
SMALL, LARGE = holding(0, replay=45 << 20), holding(0, replay=47 << 20)
WAITING = pod(state={"waiting": {}})


@pytest.mark.parametrize(
    ("memory", "shard", "report", "annotations", "reason"),
    [
        ("192Mi", pod(), SMALL, None, None),
        ("192Mi", pod(), LARGE, None, "RestartNeedsApproval"),
        ("192Mi", pod(), LARGE, {names.ALLOW_DATA_LOSS: "true"}, None),
        ("192Mi", pod(), None, None, "Updating"),
        ("192Mi", WAITING, None, None, None),
        ("1024Mi", pod(), None, None, None),
    ],
)
def test_a_lower_memory_waits_for_the_items_to_fit(memory, shard, report, annotations, reason):
    seen = observed(annotations, children=children(storage=STORAGE), pods={0: shard})
    wish = spec(memory=memory, storage=STORAGE)
    acted_on, problem = with_safe_memory(seen, wish, {0: report} if report else {})
    assert (acted_on.memory, problem and problem.reason) == ("1Gi" if reason else memory, reason)


@pytest.mark.parametrize("report", [LARGE, None])
def test_undoing_a_rise_does_not_wait_for_shards_that_never_had_it(report):
    container = {"name": names.CONTAINER, "resources": {"limits": {"memory": "192Mi"}}}
    pods = {0: pod() | {"spec": {"containers": [container]}}, 1: WAITING}
    seen = observed(children=children(storage=STORAGE), pods=pods)
    wish = spec(memory="192Mi", storage=STORAGE)
    assert with_safe_memory(seen, wish, {0: report} if report else {}) == (wish, None)
