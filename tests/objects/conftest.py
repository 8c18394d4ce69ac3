import itertools
import os

import pytest

from tests.objects.seaweedfs import seaweedfs

_numbers = itertools.count()


@pytest.fixture(scope="session")
def s3():
    with seaweedfs() as server:
        yield server


@pytest.fixture(autouse=True)
def _only_that_server(s3, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def prefix():
    return f"folder-{next(_numbers)}"


@pytest.fixture
def folder(s3, prefix):
    return f"s3://{s3.bucket}/{prefix}"
