"""Images in other programs' Parquet files."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import simplejpeg
from PIL import Image

import replaymesh as rm
from tests.steps.support import episodes_of
from tests.steps.test_parquet import assert_refused, imported, written

FRAMES = np.random.default_rng(0).integers(0, 256, (3, 8, 16, 3), np.uint8)


def png(array, mode=None):
    image = Image.fromarray(array)
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def file_of(tmp_path, cameras):
    pq.write_table(pa.table({"camera": cameras}), tmp_path / "steps.parquet")
    return tmp_path / "steps.parquet"


@pytest.mark.parametrize(
    ("frames", "field"),
    [
        (FRAMES, {"compress": "jpeg"}),
        (FRAMES, {"dtype": "uint8"}),
        (FRAMES[..., 0], {"dtype": "uint8", "shape": [8, 16]}),
        (FRAMES[..., 0].astype(np.uint16) * 257, {"dtype": "uint16", "shape": [8, 16]}),
    ],
)
def test_png_files_become_what_their_pixels_would(frames, field, tmp_path):
    path = file_of(tmp_path, [{"path": None, "bytes": png(frame)} for frame in frames])
    expected = written([{"camera": frames}], fields={"camera": field})
    assert episodes_of(imported(path, fields={"camera": field})) == episodes_of(expected)
    assert next(imported(path).steps())["camera"].tolist() == list(map(png, frames))


def test_jpeg_files_are_decoded_for_a_lossless_field(tmp_path):
    files = list(map(simplejpeg.encode_jpeg, FRAMES))
    fields = {"camera": {"dtype": "uint8", "shape": [3, 8, 16]}}
    (batch,) = imported(file_of(tmp_path, files), fields=fields).steps()
    assert (batch["camera"].transpose(0, 2, 3, 1) == list(map(simplejpeg.decode_jpeg, files))).all()


def test_lists_of_pythons_integers_are_pixels_if_they_fit(tmp_path):
    fields, frames = {"camera": {"compress": "jpeg"}}, FRAMES.tolist()
    expected = written([{"camera": FRAMES}], fields=fields)
    assert episodes_of(imported(file_of(tmp_path, frames), fields=fields)) == episodes_of(expected)
    frames[2][0][0][0] = 256
    assert_refused(expected, file_of(tmp_path, frames), "'camera'.*256")


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (png(FRAMES[0])[:-30], "a damaged PNG"),
        (png(FRAMES[0], "P"), "without a palette"),
        (png(FRAMES[0, :4]), r"\[4, 16, 3\], and the field's shape is \[8, 16, 3\]"),
        (b"GIF89a", "neither a JPEG nor a PNG"),
        (None, "only the path of 'frame.png'"),
    ],
    ids=["cut short", "palette", "size", "format", "path"],
)
def test_an_image_that_cannot_be_read_as_it_is_is_refused(last, cause, tmp_path):
    cameras = [{"bytes": data, "path": "frame.png"} for data in (png(FRAMES[0]), last)]
    buffer = rm.Buffer(capacity=10, fields={"camera": {"compress": "jpeg", "optional": True}})
    assert_refused(buffer, file_of(tmp_path, cameras), f"'camera'.*{cause}")
