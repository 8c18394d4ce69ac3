"""`defaultTable` in the shards' config, also while they run a release that lacks it."""

import dataclasses

from replaymesh.model.membership import Membership
from replaymesh_operator.diagnosis import why_default_is_unknown
from replaymesh_operator.membership import versioned_config
from tests.operator.objects import observed, pod, spec

START = Membership(uid="u1", shards=1, members=1)


def versioned(membership, image, **given):
    return versioned_config(
        observed(pods={0: pod(imageID=image)}), spec(**given), membership, {}, 0
    )


def test_a_new_image_gets_a_new_epoch_only_with_a_default_table():
    plain, _ = versioned(START, "old")
    assert versioned(plain, "new")[0] == plain
    edited, config = versioned(plain, "old", defaultTable="replay")
    assert (config.default_table, config.epoch) == ("replay", plain.epoch + 1)
    assert versioned(edited, "old", defaultTable="replay")[0] == edited
    assert versioned(edited, "new", defaultTable="replay")[0].epoch == edited.epoch + 1


def test_a_shard_that_drops_it_is_named():
    _, config = versioned(START, "old", defaultTable="replay")
    dropped = dataclasses.replace(config, default_table=None)
    behind = dataclasses.replace(dropped, epoch=config.epoch - 1)
    assert why_default_is_unknown(observed(), config, {0: config, 1: behind}) is None
    problem = why_default_is_unknown(observed(), config, {0: config, 1: dropped})
    assert (problem.reason, problem.passing) == ("ShardsTooOld", False)
    assert "pong-1" in problem.message and "replaymesh.dev/restart" in problem.message
