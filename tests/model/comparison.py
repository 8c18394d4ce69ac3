"""Compares a batch with the model's items, byte for byte."""

import numpy as np

import replaymesh as rm
from tests.model.contract_model import field_of, steps_behind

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


def accept_stale_values(table, batch, items):
    """Where an item may show any value that its step has had, it keeps the one that it shows."""
    for place, item in enumerate(items):
        for name in {name for step in item.steps for name in step.replaced if item.may_be_stale}:
            has_time_axis = table.item == "sequence" and not field_of(table, name).at
            if table.item == "episode":
                continue  # they share no steps
            values = batch[name][place] if has_time_axis else [batch[name][place]]
            steps = steps_behind(table, item, name)
            for row, step, value in zip(item.rows, steps, values, strict=False):
                had = [step.values[name], *step.replaced.get(name, [])]
                assert any(np.array_equal(value, each) for each in had), (name, value)
                row[name] = value
        item.may_be_stale = False


def _rows_with_futures(table, batch, items):
    if not items[0].ahead:
        return [item.rows for item in items]
    names = [name for name, field in table.fields.items() if field.future]
    rows = []
    for item, ahead in zip(items, batch["future_steps"], strict=True):
        assert 0 <= ahead < len(item.ahead)
        futures = {f"future_{name}": item.ahead[ahead].values[f"next_{name}"] for name in names}
        rows.append([item.rows[0] | futures | {"future_steps": np.int64(ahead)}])
    return rows


def check_batch(table, batch, items):
    assert len(batch) == len(items)
    all_rows = _rows_with_futures(table, batch, items)
    lengths = [len(item.rows) for item in items]
    if table.item != "step":
        assert batch.lengths.tolist() == lengths
    if table.item == "sequence":
        assert batch.mask.tolist() == [[t < n for t in range(table.length)] for n in lengths]
    assert set(batch.data) == set(all_rows[0][0])

    for name, actual in batch.data.items():
        field = field_of(table, name) or rm.Field()
        has_time_axis = table.item == "sequence" and field.at != "first"
        expected = []
        for rows in all_rows:
            values = [row[name] for row in (rows[:1] if field.at else rows)]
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
