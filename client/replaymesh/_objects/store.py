"""One bucket or web server. Its endpoint and credentials come from the environment."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from replaymesh._objects.calls import Call, Missing, StoreError
from replaymesh._objects.url import Url
from replaymesh.model.extras import how_to_install

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

#: S3 takes at most 10,000 parts of one size.
PART_BYTES, MAX_PARTS = 16 << 20, 10_000
_PARTS_AT_ONCE = 2
#: The pauses between the tries of one request take at most 10 s in all.
_RETRIES, _FIRST_PAUSE, _LONGEST_PAUSE = 5, timedelta(seconds=0.5), timedelta(seconds=2)
_NO_TIMEOUT_SECONDS = 86_400


class Version(NamedTuple):
    """It differs once an object is replaced."""

    size: int
    tag: str


class Store:
    """A request gets `timeout`. It is tried again if it fails, but not once that has passed."""

    def __init__(self, url: Url, timeout: float | None) -> None:
        if importlib.util.find_spec("obstore") is None:
            raise StoreError(f"URLs need obstore: {how_to_install('urls')}")
        # The child would wait for ever, and take answers that are meant for its parent.
        if _first_process() != os.getpid():
            raise StoreError(
                "obstore does not work after a fork from a process that has used it: start this"
                " one with spawn or forkserver"
            )
        seconds = _NO_TIMEOUT_SECONDS if timeout is None else min(timeout, _NO_TIMEOUT_SECONDS)
        self._store = Call(lambda: _connect(url, timedelta(seconds=seconds))).start().result()

    def version(self, url: Url) -> Version:
        if url.is_folder:
            raise Missing("it is a folder, and not an object")
        # Unlike HEAD, GET is told why it fails. The body is not read.
        return Call(lambda: _version(self._store.get(url.key).meta)).start().result()

    def is_object(self, url: Url) -> bool:
        """If not, it may be a folder. Some tools stand an empty object in for one."""
        try:
            return self.version(url).size > 0 or url.is_on_web
        except Missing:
            if url.is_on_web:
                raise
            return False

    def read(self, url: Url, begin: int, end: int) -> Call[tuple[Version, memoryview]]:
        def get() -> tuple[Version, memoryview]:
            result = self._store.get(url.key, options={"range": (begin, end)})
            return _version(result.meta), memoryview(result.bytes())

        return Call(get).start()

    def write(self, url: Url, pieces: Iterator[bytes]) -> Call[object]:
        """Not yet started. If `pieces` raises, the upload is aborted."""
        put = self._store.put
        return Call(
            lambda: put(url.key, pieces, chunk_size=PART_BYTES, max_concurrency=_PARTS_AT_ONCE)
        )

    def names_in(self, folder: Url, deep: bool = False) -> list[str]:
        """Those of its objects, relative to it."""

        def find() -> list[str]:
            if deep:
                return [each["path"] for each in self._store.list(folder.key).collect()]
            return [each["path"] for each in self._store.list_with_delimiter(folder.key)["objects"]]

        if folder.is_on_web:
            raise Missing("a web server lists no folders: give the URL of a file")
        prefix = f"{folder.key}/" if folder.key else ""
        keys = Call(find).start().result()
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

    def delete(self, url: Url) -> None:
        Call(lambda: self._store.delete(url.key)).start().result()


@functools.cache
def _first_process() -> int:
    return os.getpid()


def _connect(url: Url, timeout: timedelta) -> ObjectStore:
    from obstore.store import HTTPStore, from_url

    # `from_url` would take some hosts' https:// for a bucket, and look for credentials.
    connect = HTTPStore.from_url if url.is_on_web else from_url
    store: ObjectStore = connect(
        f"{url.scheme}://{url.host}",
        # Plain HTTP is used only where the URL or the endpoint asks for it.
        client_options={"timeout": timeout, "allow_http": True},
        retry_config={
            "max_retries": _RETRIES,
            "retry_timeout": timeout,
            "backoff": {"init_backoff": _FIRST_PAUSE, "max_backoff": _LONGEST_PAUSE, "base": 2},
        },
    )
    return store


def _version(meta: ObjectMeta) -> Version:
    return Version(meta["size"], meta["e_tag"] or str(meta["last_modified"]))
