"""Turning whatever users hand in into NumPy arrays, without changing a value in silence."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model import _store
from replaymesh.model.containers import has_missing_cells, plain_number, unwrapped
from replaymesh.model.errors import Error, InvalidInput
from replaymesh.model.extras import how_to_install

#: Only topics hold these.
FLOAT8_TYPES = tuple(
    f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
)
_FLOAT_KINDS = "fV"  # NumPy files bfloat16 under "V"
#: NumPy's limit on axes.
_MAX_NESTING = 64
#: Python refuses to print very long integers.
_PRINTED_BITS = 2048
_ID_CURE = (
    "ids need 64 bits, and JAX cuts arrays to 32 unless jax_enable_x64 is set. Keep batch.ids"
    " out of jax.jit and jax.device_put, or import replaymesh.integrations.jax and give them the"
    " whole batch"
)


def dtype_named(name: str) -> np.dtype[Any]:
    if name != "bfloat16" and name not in FLOAT8_TYPES:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise Error(f"{name} needs ml_dtypes: {how_to_install('bfloat16')}") from None
    if not hasattr(ml_dtypes, name):
        raise Error(f"{name} needs a later ml_dtypes: pip install --upgrade ml_dtypes")
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def is_float(dtype_name: str) -> bool:
    return "float" in dtype_name


def describe(value: Any) -> str:
    """A few words on a value, for an error message."""
    if isinstance(value, int) and value.bit_length() > _PRINTED_BITS:
        return f"an integer of {value.bit_length()} bits"
    if isinstance(value, np.ndarray) and value.ndim:
        return f"{value.dtype.name}{list(value.shape)}"
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype.name} {value}"
    if getattr(value, "is_nested", None) is True:
        return "a nested tensor"
    if getattr(value, "shape", None) and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    if hasattr(type(value), "null_count") and hasattr(value, "type"):
        return f"an Arrow column of {len(value)} {value.type}"
    return f"{type(value).__name__} {' '.join(reprlib.repr(value).splitlines())}"


def to_host(value: Any) -> NDArray[Any]:
    """An array of numbers from a scalar, a sequence, or an array of any library."""
    parts = value if type(value) is list else [value]
    may_be_masked = any(kind.__module__.startswith("numpy.ma") for kind in set(map(type, parts)))
    if may_be_masked and any(map(np.ma.is_masked, parts)):
        raise InvalidInput("masked values cannot be stored: fill them first")
    try:
        array = _stacked(value, 0)
    except MemoryError:
        raise
    except Exception as error:  # each library has errors of its own
        raise InvalidInput(f"{describe(value)} is not an array: {error}") from None
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        cure = ": pass a list" if isinstance(value, Iterator | Set) else ""
        raise InvalidInput(f"{describe(value)} is not made of numbers of at most 64 bits{cure}")
    return array


def _stacked(value: Any, depth: int) -> NDArray[Any]:
    array = as_array(value := unwrapped(value))
    if array.dtype == object and isinstance(value, list) and depth < _MAX_NESTING:
        return np.asarray([_stacked(each, depth + 1) for each in value])
    return array


def as_array(value: Any) -> NDArray[Any]:
    """`np.asarray`, also for what NumPy cannot read by itself."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        if str(tensor.dtype) == "torch.bfloat16":
            return np.asarray(tensor.float().numpy(), dtype_named("bfloat16"))
        return np.asarray(tensor.numpy())
    if hasattr(type(value), "columns") and has_missing_cells(value):
        raise ValueError("it has missing values, which would become NaN: fill them first")
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError):
        if not isinstance(value, list):
            raise
        # NumPy cannot read tensors that have gradients, are bfloat16 or are on a device.
        return np.asarray([as_array(each) for each in value])


def cast(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`array` as a C-contiguous `dtype`, if at most float precision is lost."""
    source = array.dtype
    if source == dtype or (source.kind != "V" and np.can_cast(source, dtype, "safe")):
        return np.asarray(array, dtype, order="C")
    if source.kind == "c" and dtype.kind != "c":
        raise InvalidInput("complex numbers do not fit")
    if source.kind == "V":
        array = array.astype(np.float32)
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        if dtype.kind in _FLOAT_KINDS + "c":
            fits = np.isfinite(result) | ~np.isfinite(array)
        elif dtype.kind == "b":
            fits = result == array
        else:
            limits = np.iinfo(dtype)
            # As Python numbers, since 2**63 - 1 and 2.0**63 are equal as float64.
            if (
                array.size
                and not limits.min <= array.min().item() <= array.max().item() <= limits.max
            ):
                fits = (array >= limits.min) & (array < limits.max)
            else:
                fits = result.astype(array.dtype) == array
    if not fits.all():
        raise InvalidInput(f"{array[~fits].flat[0]} does not fit")
    return result


def to_dtype(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`to_host`, then `cast`."""
    if type(value) is np.ndarray and value.dtype is dtype and value.flags.c_contiguous:
        return value
    array = to_host(value := unwrapped(value))
    # NumPy makes floats of a list that mixes kinds of numbers, which rounds large integers.
    may_be_rounded = isinstance(value, list) and dtype.kind in "iu" and array.dtype == np.float64
    if may_be_rounded and (np.abs(array) >= 2**53).any():
        numbers = [cast(to_host(number), dtype) for number in np.array(value, object).flat]
        return np.array(numbers, dtype).reshape(array.shape)
    return cast(array, dtype)


def one_per_step(name: str, values: Any, dtype: type, shape: tuple[int, ...]) -> NDArray[Any]:
    """Priorities or a mask for steps with these leading axes. A single value serves for all."""
    try:
        array = cast(to_host(values), np.dtype(dtype))
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None
    if array.shape in (shape, (*shape, 1)):
        return array
    if array.ndim == 0:
        return np.full(shape, array)
    raise InvalidInput(f"{name} must have the shape {list(shape)}, got {list(array.shape)}")


#: For so few, plain Python is faster than NumPy.
FEW_IDS = 64


def flat_ids(ids: Any) -> NDArray[np.int64]:
    is_usual = type(ids) is np.ndarray and ids.dtype == np.int64 and ids.strides == (8,)
    if is_usual and len(ids) <= FEW_IDS and min(ids.tolist(), default=0) >= 0:
        return ids  # type: ignore[no-any-return]
    if hasattr(ids, "ids"):
        raise InvalidInput("ids: got a batch: pass its .ids")
    try:
        array = to_host(ids)
        if array.size and array.dtype.kind not in "iu":
            raise InvalidInput(f"expected integers from batch.ids, got {describe(array)}")
        if array.size and array.dtype.itemsize < 8:
            raise InvalidInput(f"got {describe(array)}: {_ID_CURE}")
        flat = cast(array, np.dtype(np.int64)).reshape(-1)
    except InvalidInput as error:
        raise InvalidInput(f"ids: {error}") from None
    if (flat < 0).any():
        raise InvalidInput(
            f"the id at position {np.argmax(flat < 0)} is negative. If it is from a Mix, call"
            f" mix.update_priorities, or convert it with mix.table_ids. If not: {_ID_CURE}"
        )
    return flat


def doubt_about_ids(ids: NDArray[np.int64]) -> str | None:
    """Ids count from a clock, so small or round ones were cut down, or never were ids."""
    if len(ids) and (first := ids.item(0)) >= _store.SMALLEST_ID and first % _store.ROUNDED_ID_STEP:
        return None
    if len(ids) and ids.max() < _store.SMALLEST_ID:
        return (
            f"ids such as {ids[0]} name no item, so the call changes nothing. They are not"
            f" positions in the table: {_ID_CURE}"
        )
    if len(ids) > 1 and not (ids % _store.ROUNDED_ID_STEP).any():
        return (
            f"ids such as {ids[0]} have been rounded to float32, as by torch.Tensor(ids), and no"
            " longer name their items: keep batch.ids as int64"
        )
    return None


def whole_number(name: str, value: Any, lowest: int, highest: int) -> int:
    if type(value) is int and lowest <= value <= highest:
        return value
    value = plain_number(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise InvalidInput(f"{name} must be a whole number, got {describe(value)}")
    if not lowest <= value <= highest:
        got = describe(value) if value.bit_length() > _PRINTED_BITS else value
        raise InvalidInput(f"{name} must be from {lowest} to {highest}, got {got}")
    return int(value)


def real_number(name: str, value: Any) -> float:
    if type(value) is float and 0 <= value <= 1000:
        return value
    value = plain_number(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value <= 1000:
        raise InvalidInput(f"{name} must be a number from 0 to 1000, got {describe(value)}")
    return float(value)
