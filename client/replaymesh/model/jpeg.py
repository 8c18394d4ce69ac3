"""Which images `compress: jpeg` takes, and one frame's way to JPEG and back."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaymesh.model.errors import Error, InvalidInput
from replaymesh.model.extras import how_to_install

#: A frame of one of these types is JPEG already.
ENCODED_TYPES = (bytes, bytearray, memoryview)
#: libjpeg's limit.
MAX_SIDE = 65_500
_START_OF_SCAN = b"\xff\xda"
#: By the colour space in a header. The others are those of print, with four channels.
_CHANNELS = {"Gray": 1, "YCbCr": 3, "RGB": 3}
_OTHERWISE = "or give the field compress: true, which is lossless"


@functools.cache
def codec() -> Any:
    try:
        import simplejpeg
    except ImportError:
        cure = how_to_install("jpeg")
        raise Error(f"a field with compress: jpeg needs simplejpeg: {cure}") from None
    return simplejpeg


def check_field(dtype: str, shape: tuple[int, ...] | None, ragged: bool) -> None:
    """A shape of None is not yet known."""
    check_dtype(dtype)
    if ragged:
        raise InvalidInput("compress: jpeg needs frames of one size: it cannot be used with ragged")
    if shape is not None:
        Format(shape)


def check_dtype(dtype: str) -> None:
    if dtype == "uint8":
        return
    cure = f"Convert them to uint8 from 0 to 255, {_OTHERWISE}"
    if dtype == "bytes":
        cure = "Declare no dtype: the field also takes frames that are JPEG bytes already"
    elif dtype == "str":
        cure = "For a JPEG file, pass its bytes"
    raise InvalidInput(f"compress: jpeg needs uint8 images, not {dtype}. {cure}")


def cure_for_shape(shape: tuple[int, ...]) -> str:
    """For an array that is no frame of a field whose shape is known."""
    if len(shape) == 1:
        return ". If this is an encoded JPEG, pass it as bytes"
    return ". All frames of a field have one size and one order of axes: resize or transpose it"


def _header(data: bytes) -> tuple[int, int, int]:
    """Raises ValueError."""
    if not data:
        raise ValueError("it is empty")
    try:
        height, width, colors, _ = codec().decode_jpeg_header(data)
    except KeyError:  # simplejpeg has no name for some values of a header
        raise ValueError("its colour space or subsampling is unknown") from None
    if colors not in _CHANNELS:
        raise ValueError(f"its colours are {colors}, and not grey or RGB")
    return height, width, _CHANNELS[colors]


def shape_in_header(data: bytes) -> tuple[int, int, int]:
    try:
        return _header(data)
    except ValueError as error:
        raise InvalidInput(explain_bad_bytes(error)) from None


def explain_bad_bytes(error: ValueError) -> str:
    return (
        f"its bytes are no JPEG that it can take: {error}. Pass a whole JPEG file of the field's"
        " size, or the image as a uint8 array"
    )


class Format:
    """How a field's shape holds an image. Raises InvalidInput if it holds none."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        #: Three channels, which come first. A single channel is the same bytes in any place.
        self.is_planar = False
        if len(shape) == 2:
            image = (*shape, 1)
        elif len(shape) == 3 and shape[2] in (1, 3):
            image = shape
        elif len(shape) == 3 and shape[0] in (1, 3):
            image, self.is_planar = (*shape[1:], shape[0]), shape[0] == 3
        else:
            raise InvalidInput(
                "compress: jpeg needs images of [height, width], or with 1 or 3 channels first or"
                f" last; got {list(shape)}. {_cure_for_axes(shape)}, {_OTHERWISE}"
            )
        if not all(0 < side <= MAX_SIDE for side in image):
            raise InvalidInput(
                f"compress: jpeg needs sides of 1 to {MAX_SIDE} pixels, got {list(shape)}"
            )
        #: Height, width and channels.
        self.image = image
        self._colors, self._subsampling = ("GRAY", "Gray") if image[2] == 1 else ("RGB", "420")
        #: A camera's frames all start alike, and parsing that again would slow each one down.
        self._good_headers: tuple[bytes, ...] = ()

    def encode(self, frame: NDArray[np.uint8], quality: int) -> bytes:
        # Copying plane by plane is several times as fast as a transposed copy.
        image = np.stack(list(frame), axis=-1) if self.is_planar else frame.reshape(self.image)
        data: bytes = codec().encode_jpeg(image, quality, self._colors, self._subsampling)
        return data

    def decode(self, data: bytes, into: NDArray[np.uint8] | None = None) -> None:
        """Fill all of `into`, with the channels last, or raise ValueError."""
        # The decoder would fill only a part of `into` with a smaller image.
        if not data.startswith(self._good_headers):
            self._check_header(data)
        codec().decode_jpeg(data, self._colors, buffer=into, strict=True)

    def _check_header(self, data: bytes) -> None:
        if (found := _header(data)) != self.image:
            raise ValueError(
                f"its height, width and channels are {list(found)}, and not {list(self.image)}"
            )
        at = data.index(_START_OF_SCAN) + 2
        header = data[: at + int.from_bytes(data[at : at + 2])]
        with contextlib.suppress(ValueError):  # the marker may be a thumbnail's
            if _header(header) == found:
                self._good_headers = (header,)


def _cure_for_axes(shape: tuple[int, ...]) -> str:
    if len(shape) > 3:
        return (
            "Write one frame in a step: use stack for the last few, a field for each camera,"
            " num_envs for environments and extend for several steps"
        )
    if len(shape) == 3:
        return "Leave out an alpha or depth channel, or write single frames and use stack"
    return "Pass an image, or an encoded JPEG as bytes"
