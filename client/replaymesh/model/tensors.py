"""Arrays and torch's tensors as plain bytes, with no conversion, and without importing torch."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.arrays import FLOAT8_TYPES, describe, to_host
from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.field import DTYPES, TEXT_TYPES

Bytes = NDArray[np.uint8]
#: The types that a topic's arrays may have, each with its size.
ITEM_BYTES = {
    name: 2 if name == "bfloat16" else np.dtype(name).itemsize
    for name in DTYPES
    if name not in TEXT_TYPES
} | dict.fromkeys(FLOAT8_TYPES, 1)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def type_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.") if is_tensor(value) else str(value.dtype.name)


class TensorBytes:
    """A tensor's bytes, of which each slice comes to the host only when it is taken."""

    def __init__(self, tensor: Any) -> None:
        try:
            flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
            if flat.stride(0) != 1:  # as it may be with one element or none, which `view` refuses
                flat = flat.as_strided(flat.shape, (1,))
            self._bytes = flat.view(sys.modules["torch"].uint8)
            self[:1]
        except Exception as error:  # each kind of tensor has errors of its own
            raise InvalidInput(f"{describe(tensor)} is not a plain tensor: {error}") from None

    def __len__(self) -> int:
        return len(self._bytes)

    def __getitem__(self, part: slice) -> Bytes:
        return np.asarray(self._bytes[part].cpu().numpy())


def bytes_of(value: Any) -> tuple[str, tuple[int, ...], Bytes | TensorBytes]:
    """The type's name, the shape, and the bytes in C order."""
    if getattr(value, "is_nested", None) is True:
        raise InvalidInput("its rows may differ in length")
    is_float8 = getattr(getattr(value, "dtype", None), "name", None) in FLOAT8_TYPES
    array = value if is_tensor(value) else np.asarray(value) if is_float8 else to_host(value)
    if (name := type_name(array)) not in ITEM_BYTES:
        raise InvalidInput(f"the type {name} cannot be stored")
    if is_tensor(array):
        return name, tuple(array.shape), TensorBytes(array)
    native = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return name, array.shape, native.reshape(-1).view(np.uint8)


class Target:
    """An array or a tensor of the caller's, which is to be given new bytes."""

    def __init__(self, given: Any) -> None:
        self.given = given
        #: For one that is not in C order: what takes the bytes until `finish`.
        self._copy: Any = None
        if is_tensor(given):
            if given.device.type != "cpu":
                raise InvalidInput(f"it is on {given.device}, and only CPU tensors are written to")
            if str(given.layout) != "torch.strided":
                raise InvalidInput(f"it is {given.layout}, and only dense tensors are written to")
            if given.numel() and any(
                n > 1 and not s for n, s in zip(given.shape, given.stride(), strict=True)
            ):
                raise InvalidInput("it is expanded, so its elements share memory")
            if not given.is_contiguous() or given.is_conj() or given.is_neg():
                self._copy = given.new_empty(given.shape)
            self.bytes = TensorBytes(given if self._copy is None else self._copy)[:]
            return
        if not (given.flags.writeable and given.dtype.isnative):
            raise InvalidInput("it is read-only, or in another byte order")
        if not given.flags.c_contiguous:
            self._copy = np.empty(given.shape, given.dtype)
        self.bytes = (
            np.asarray(given if self._copy is None else self._copy).reshape(-1).view(np.uint8)
        )

    def finish(self) -> None:
        if is_tensor(self.given):
            torch = sys.modules["torch"]
            if self._copy is not None:
                with torch.inference_mode():  # which may write to tensors of either mode
                    self.given.detach().copy_(self._copy)
            if not self.given.is_inference():
                # Or a backward pass would use the new values for an earlier forward pass.
                torch.autograd.graph.increment_version(self.given)
        elif self._copy is not None:
            self.given[...] = self._copy
