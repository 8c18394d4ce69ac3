"""Paths as people type them, for `save`, `load` and `serve`."""

import os
import warnings
from pathlib import Path

import pytest

import replaymesh as rm
from tests.contract.helpers import column

pytestmark = [
    pytest.mark.filterwarnings("error::replaymesh.DataWarning"),
    pytest.mark.usefixtures("home"),
]


def holding(number):
    buffer = rm.Buffer(capacity=10)
    buffer.add({"x": number})
    return buffer


def loaded(path):
    buffer = rm.Buffer(capacity=10)
    buffer.load(path)
    return column(buffer, "x")


@pytest.mark.parametrize("path", ["~/a", Path("~/a"), b"~/a"], ids=repr)
def test_a_tilde_is_the_home_folder(home, path):
    holding(7).save(path)
    assert (os.listdir(home), os.listdir()) == (["a"], [])
    assert loaded(path) == [7]


def test_an_archive_in_a_folder_named_tilde_is_still_the_one_meant(home):
    os.makedirs("~/runs")  # Python does not expand it, so programs have such folders.
    told = r"work/~/runs/a, as a folder that is really named ~ .*/home/runs/a: move it"
    with pytest.warns(rm.DataWarning, match=told):
        holding(1).save("~/runs/a")
    (home / "runs").mkdir()
    holding(2).save(home / "runs/a")
    with pytest.warns(rm.DataWarning, match=told):
        holding(3).save("~/runs/a")
    with pytest.warns(rm.DataWarning, match=told):
        assert loaded("~/runs/a") == [3]
    assert (loaded("./~/runs/a"), loaded(home / "runs/a")) == ([3], [2])


ODD = {
    "a\n": "white space",
    " a": "white space",
    '"a"': "in quotes",
    "$RUN": "variable that nothing expands",
    "${RUN}.archive": "variable that nothing expands",
    "~no-such-user": "write ~/",
}


@pytest.mark.parametrize("path", ODD)
def test_a_name_that_is_seldom_meant_is_used_and_told_of(path):
    with pytest.raises(rm.InvalidInput, match=f"no such file.*{ODD[path]}"):
        loaded(path)
    with pytest.warns(rm.DataWarning, match=ODD[path]):
        holding(7).save(path)
    assert (os.listdir(), loaded(path)) == ([path], [7])


@pytest.mark.parametrize("path", ["$HOME/data", "", "data\n"])
def test_serve_tells_of_such_a_name_before_it_makes_anything(path):
    with pytest.raises(rm.DataWarning, match="the path"):
        rm.serve(rm.Table(capacity=10), directory=path)
    assert os.listdir() == []


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket/run", "file:///run"])
def test_a_url_makes_no_folder(url):
    table = rm.Table(capacity=10)
    for use in (rm.serve, lambda path: rm.serve(table, directory=path)):
        with pytest.raises(rm.InvalidInput, match="is a URL: give a path"):
            use(url)
    assert os.listdir() == []


@pytest.mark.parametrize(
    "path", [None, 3, "\ud800", "a\0", "", "/", "~", "a" * 5000], ids=lambda p: ascii(p)[:9]
)
def test_what_is_no_file_is_refused(path):
    for use in (holding(1).save, loaded):
        with (
            warnings.catch_warnings(action="ignore"),
            pytest.raises(rm.Error, match=r"path|cannot"),
        ):
            use(path)
    assert os.listdir() == []
