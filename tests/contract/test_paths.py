"""Paths as people type them, for `save`, `load` and `serve`."""

import os
import sys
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


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("file:///run", "file:// is not supported"),
        ("memory://run", "memory:// is not supported"),
        ("s3:///run", "is not like"),
        ("s3://bucket/a//b", "is not like"),
        ("s3://bucket/../b", "is not like"),
        ("s3://key:hunter2@bucket/run", "may not hold"),
        ("s3://key:hunter2/x@bucket/run", "may not hold"),
        ("http://127.0.0.1:1/run?signature=hunter2", "may not hold"),
    ],
)
def test_a_bad_url_is_refused_without_its_secret(url, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    for use in (holding(1).save, loaded):
        with pytest.raises(rm.InvalidInput, match=cause) as caught:
            use(url)
        assert "hunter2" not in str(caught.value)
    assert os.listdir() == []


def test_the_extra_for_urls_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    for use in (holding(1).save, loaded):
        with pytest.raises(rm.Error, match=r"s3://bucket/run: .*replaymesh\[urls\]"):
            use("s3://bucket/run")


def test_a_dash_and_a_folder_named_like_a_scheme_are_still_paths(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    holding(1).save("-")
    with pytest.raises(rm.InvalidInput, match="lost a /"):
        loaded(Path("s3://bucket/run"))
    os.makedirs("s3:/bucket")
    with pytest.warns(rm.DataWarning, match="taken to mean the folder"):
        holding(2).save("s3://bucket/run")
    assert (loaded("-"), loaded("./s3:/bucket/run")) == ([1], [2])
