"""A mix as tensors, under worker processes, and on real DDP ranks."""

import datetime

import numpy as np
import pytest
import torch
import torch.distributed as dist

import replaymesh as rm
from replaymesh.integrations.torch import ReplayDataset, ReplayLoader, to_torch
from tests.contract.helpers import fill, priorities_by

ITEMS = 500


def filled(table, place):
    fill(table, np.random.default_rng(place).uniform(0.01, 10, ITEMS), first=place * ITEMS)
    return table


@pytest.fixture
def mix(buffer_on):
    return rm.Mix([filled(buffer_on(2, capacity=4 * ITEMS), place) for place in (0, 1)], [1, 3])


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_a_loader_gives_mixed_batches_whose_ids_work_here(mix, start):
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    batches = list(ReplayLoader(ReplayDataset(mix, 32, batches=6), **workers))
    assert len({tuple(batch.sources.tolist()) for batch in batches}) == 6
    for batch in batches:
        assert torch.equal(batch.sources, batch["x"] // ITEMS) and batch.sources.sum() == 24
        mix.update_priorities(torch.as_tensor(batch.ids), batch["x"] + 100.0)
    for table in mix.tables:
        table.flush()
    priorities = priorities_by(mix.tables[0]) | priorities_by(mix.tables[1])
    drawn = {x: x + 100 for batch in batches for x in batch["x"].tolist()}
    assert {x: priority for x, priority in priorities.items() if priority >= 100} == drawn


def test_sources_move_with_the_batch_and_float_ids_are_refused(mix):
    batch = to_torch(mix.sample(8), "meta")
    assert batch.sources.device.type == "meta"
    assert to_torch(mix.tables[0].sample(1)).sources is None
    with pytest.raises(rm.InvalidInput, match="int64"):
        mix.update_priorities(torch.as_tensor(batch.ids).float(), 1)


def test_an_in_process_table_keeps_a_mix_from_workers(mix):
    local = filled(rm.Buffer(capacity=ITEMS), 0)
    dataset = ReplayDataset(rm.Mix([local, mix.tables[1]]), 4, batches=2)
    assert len(list(ReplayLoader(dataset))) == 2
    with pytest.raises(rm.InvalidInput, match=r"rm\.serve"):
        list(ReplayLoader(dataset, num_workers=1))


def draw_as_rank(rank, address, name, folder):
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/meeting", patience, 2, rank)
    with rm.connect(address, name, seed=0) as online:
        # The first table gives a row to only some batches.
        mix = rm.Mix([filled(rm.Buffer(capacity=ITEMS, seed=rank), 0), online], [1, 39])
        loader = ReplayLoader(ReplayDataset(mix, 16, beta=0.7, batches=30))
        seen = [[each["x"], each.sources, each.probabilities, each.weights] for each in loader]
    np.save(folder / f"{rank}", np.array(seen))
    dist.destroy_process_group()


def test_ddp_ranks_align_each_tables_weights(mix, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    online = mix.tables[1]
    torch.multiprocessing.spawn(draw_as_rank, (online.address, online.settings.name, tmp_path), 2)
    first, second = (np.load(tmp_path / f"{rank}.npy") for rank in (0, 1))
    assert np.mean(first[:, 0] == second[:, 0]) < 0.05
    for _, sources, probabilities, weights in np.concatenate([first, second], 2):
        for rows in (sources == place for place in np.unique(sources)):
            expected = (probabilities[rows] / probabilities[rows].min()) ** -0.7
            np.testing.assert_allclose(weights[rows], expected, rtol=1e-4)
