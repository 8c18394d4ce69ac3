"""Other libraries' arrays as a Ragged's rows, and their tables as one field."""

import polars as pl
import pytest
import torch

import replaymesh as rm


def test_a_tensor_of_one_row_gives_a_ragged_as_an_array_does():
    ragged = rm.Ragged([1, 2, 3], [1, 2])
    assert ragged[torch.tensor([1])].padded().tolist() == [[2, 3]]
    assert ragged[torch.tensor(1)].tolist() == [2, 3]


def test_a_null_in_a_polars_frame_does_not_become_nan():
    with pytest.raises(rm.InvalidInput, match="missing values"):
        rm.Buffer(capacity=9).extend({"x": pl.DataFrame({"a": [1.0, None], "b": [3.0, 4.0]})})
