"""Compares a batch with the model's items, byte for byte."""

import numpy as np

import replaymesh as rm

#: The library sums these in its own order.
_COMPUTED = ("reward", "discount", "lambda_return")


def keys_of(table, batch):
    """Each item's first step's `number`."""
    numbers = batch["number"]
    if table.item == "episode":
        return numbers[np.cumsum(batch.lengths) - batch.lengths].tolist()
    return (numbers[:, 0] if table.item == "sequence" else numbers).tolist()


def _padding_like(value, is_ragged):
    if isinstance(value, str | bytes):
        return value[:0]
    return value[:0] if is_ragged else np.zeros_like(value)


def check_batch(table, batch, items):
    assert len(batch) == len(items)
    lengths = [len(item.rows) for item in items]
    if table.item != "step":
        assert batch.lengths.tolist() == lengths
    if table.item == "sequence":
        assert batch.mask.tolist() == [[t < n for t in range(table.length)] for n in lengths]
    assert set(batch.data) == set(items[0].rows[0])

    for name, actual in batch.data.items():
        field = table.fields.get(name.removeprefix("next_"), rm.Field())
        has_time_axis = table.item == "sequence" and field.at != "first"
        expected = []
        for item in items:
            values = [row[name] for row in (item.rows[:1] if field.at else item.rows)]
            if has_time_axis:
                values += [_padding_like(values[0], field.ragged)] * (table.length - len(values))
            expected += values
        leading = (len(items), table.length) if has_time_axis else (len(expected),)

        if field.ragged:
            assert actual.lengths.tolist() == [len(value) for value in expected], name
            actual, expected = actual.values, np.concatenate(expected)
        elif actual.dtype == object:
            assert (actual.shape, actual.ravel().tolist()) == (leading, expected), name
            continue
        else:
            expected = np.stack(expected).reshape(leading + np.shape(expected[0]))
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        if name in _COMPUTED:
            assert np.allclose(actual, expected, rtol=1e-6, atol=1e-6), (name, actual, expected)
        else:
            assert actual.tobytes() == expected.tobytes(), (name, actual, expected)
