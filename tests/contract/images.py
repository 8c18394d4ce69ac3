"""Camera frames for tests, and what the bare JPEG library makes of them."""

import numpy as np
import simplejpeg


def frames(count, shape=(16, 24, 3), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def _is_planar(frame):
    return frame.ndim == 3 and frame.shape[2] not in (1, 3)


def encoded(frame, quality=90):
    image = np.ascontiguousarray(
        np.atleast_3d(np.moveaxis(frame, 0, 2) if _is_planar(frame) else frame)
    )
    colors = ("RGB", "420") if image.shape[2] == 3 else ("GRAY", "Gray")
    return simplejpeg.encode_jpeg(image, quality, *colors)


def after_jpeg(frame, quality=90):
    data = encoded(frame, quality)
    is_grey = simplejpeg.decode_jpeg_header(data)[2] == "Gray"
    image = simplejpeg.decode_jpeg(data, "GRAY" if is_grey else "RGB")
    return np.moveaxis(image, 2, 0) if _is_planar(frame) else image.reshape(frame.shape)


def all_after_jpeg(several, quality=90):
    return np.stack([after_jpeg(frame, quality) for frame in several])


def with_size(data, height, width):
    """The same JPEG, with a header that claims this size."""
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + height.to_bytes(2) + width.to_bytes(2) + data[at + 4 :]
