"""Objects at URLs, as files. Only their use imports obstore, which does all the talking."""

from replaymesh._objects.calls import Missing, StoreError
from replaymesh._objects.download import Download
from replaymesh._objects.store import Store
from replaymesh._objects.upload import uploading
from replaymesh._objects.url import Url

__all__ = ["Download", "Missing", "Store", "StoreError", "Url", "uploading"]
