"""Image files in a binary column: JPEG, and the PNG that LeRobot and Hugging Face write."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from replaymesh.model import jpeg
from replaymesh.model.errors import InvalidInput

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
#: A PNG header's bit depth and colour type, and those whose values Pillow gives as they are.
_PNG_FORM, _EXACT_FORMS = slice(24, 26), {(8, 0), (8, 2), (8, 4), (8, 6), (16, 0)}


def is_jpeg(data: bytes) -> bool:
    return data.startswith(_JPEG)


def decoded(data: bytes, shape: tuple[int, ...] | None) -> NDArray[Any]:
    """In this shape, whose channels may be first, last or left out. For None, they are last."""
    if not data.startswith((_JPEG, _PNG)):
        raise InvalidInput("it has bytes that are neither a JPEG nor a PNG file")
    image = np.atleast_3d(_from_jpeg(data) if is_jpeg(data) else _from_png(data))
    if shape is None:
        return image
    for each in (image, image.transpose(2, 0, 1), image[..., 0] if image.shape[2] == 1 else image):
        if each.shape == shape:
            return each
    raise InvalidInput(
        f"it has an image whose height, width and channels are {list(image.shape)}, and the"
        f" field's shape is {list(shape)}"
    )


def _from_jpeg(data: bytes) -> NDArray[np.uint8]:
    image = np.empty(jpeg.shape_in_header(data), np.uint8)
    try:
        jpeg.Format(image.shape).decode(data, image.reshape(-1))
    except ValueError as error:
        raise InvalidInput(jpeg.explain_bad_bytes(error)) from None
    return image


def _from_png(data: bytes) -> NDArray[Any]:
    try:
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            image.verify()  # decoding alone does not read the checksums
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            values = np.asarray(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InvalidInput(f"it has a damaged PNG image: {error}") from None
    if tuple(data[_PNG_FORM]) not in _EXACT_FORMS:
        raise InvalidInput(
            "it has a PNG image that is neither of 8 bits without a palette nor grey of 16 bits:"
            " convert it"
        )
    return values
