"""The URLs that name objects."""

from __future__ import annotations

import dataclasses
import urllib.parse

from replaymesh.model.errors import InvalidInput

_BUCKET_SCHEMES, _WEB_SCHEMES = ("s3", "gs", "az"), ("http", "https")


@dataclasses.dataclass(frozen=True)
class Url:
    """It holds no credentials, so it may be shown."""

    scheme: str
    #: The bucket, or the web server.
    host: str
    #: As written. It is empty or ends with / for a folder.
    path: str

    @staticmethod
    def parse(text: str) -> Url:
        scheme, _, rest = text.partition("://")
        host, _, path = rest.partition("/")
        url = Url(scheme.lower(), host, path)
        if url.scheme not in _BUCKET_SCHEMES + _WEB_SCHEMES:
            raise InvalidInput(
                f"{scheme}:// is not supported: give a path on this machine, or a URL that starts"
                " with s3://, gs://, az://, https:// or http://"
            )
        # A password may have a / in it, which would make it look like a port and a path.
        if "@" in host or (":" in host and "@" in path) or (url.is_on_web and "?" in rest):
            raise InvalidInput(
                "a URL may not hold a user, a password or a query, since it is shown in messages:"
                " credentials come from the environment"
            )
        parts = url.key.split("/") if path else []
        if not host or not text.isprintable() or {"", ".", ".."} & set(parts):
            raise InvalidInput(
                f"{text!r} is not like {url.scheme}://bucket/folder/name: its parts must be"
                " printable, and none may be empty, . or .."
            )
        return url

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}/{self.path}"

    @property
    def is_on_web(self) -> bool:
        """A web server only gives out files: it takes none, and lists none."""
        return self.scheme in _WEB_SCHEMES

    @property
    def is_folder(self) -> bool:
        return not self.path or self.path.endswith("/")

    @property
    def key(self) -> str:
        """A bucket's keys are literal, as they are to the clouds' own tools."""
        return (urllib.parse.unquote(self.path) if self.is_on_web else self.path).removesuffix("/")

    def __truediv__(self, name: str) -> Url:
        return dataclasses.replace(self, path=f"{self.path}{'/' * (not self.is_folder)}{name}")
