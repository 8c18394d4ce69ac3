"""A call into obstore. It runs on a thread of its own, since it looks at no signals."""

from __future__ import annotations

import math
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from replaymesh.model.errors import Error, InvalidInput
from replaymesh.session import suspension

_Result = TypeVar("_Result")
_AWAITED_SECONDS, _BLOCKED_SECONDS = 0.005, 1.0
_SECRET_VARIABLE = re.compile(r"(AWS|GOOGLE|AZURE)_.*(KEY|KEY_ID|SECRET|TOKEN)")
_MAX_CHARACTERS = 500


class StoreError(Error):
    """Its message has no credentials."""


class Missing(StoreError, InvalidInput):
    """There is no such object."""


class Call(Generic[_Result]):
    _result: _Result

    def __init__(self, function: Callable[[], _Result]) -> None:
        #: Notified when the call ends. Its function may notify it too.
        self.changed = threading.Condition()
        self.has_ended = False
        self._error: StoreError | None = None
        self._thread = threading.Thread(
            target=self._run, args=(function,), name="replaymesh-objects", daemon=True
        )

    def start(self) -> Call[_Result]:
        self._thread.start()
        return self

    def _run(self, function: Callable[[], _Result]) -> None:
        try:
            self._result = function()
        except BaseException as error:  # A panic in Rust is no Exception.
            self._error = _explained(error)
        with self.changed:
            self.has_ended = True
            self.changed.notify_all()

    def wait(self, is_done: Callable[[], object] = bool, seconds: float = math.inf) -> None:
        """Until that holds or the call has ended. In `buffer.aio`, other tasks run meanwhile."""
        deadline, suspend = time.monotonic() + seconds, suspension.current.get()
        while time.monotonic() < deadline:
            with self.changed:
                pause = _BLOCKED_SECONDS if suspend is None else 0
                if self.changed.wait_for(lambda: self.has_ended or is_done(), pause):
                    return
            if suspend is not None:
                suspend(suspension.Turn(), _AWAITED_SECONDS)

    def result(self) -> _Result:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._result


def _explained(error: BaseException) -> StoreError:
    text, _, details = str(error).partition("\n\nDebug source:")
    # The body of a refusal may repeat the request, with its key and token.
    text, body = [*re.split(r"(?<=status code: \d{3}).*?:", text, maxsplit=1), ""][:2]
    code = "".join(re.findall(r"<Code>(\w+)</Code>", body)[:1])
    status = "".join(re.findall(r"status code: (\d{3})", text)[:1])
    server = "".join(re.findall(r"Error performing \w+ (https?://[^/\s]+)", text)[-1:])
    answer = f"{server} answers {status} {code}".strip()
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return StoreError(_harmless(f"there is no such bucket ({answer}): make it first"))
    if isinstance(error, FileNotFoundError) and code != "NoSuchUpload":
        return Missing(_harmless(f"there is no such object ({answer})"))
    if status in ("401", "403"):
        text = f"access is refused ({answer}): check the credentials, and what they may do"
    elif code in ("PermanentRedirect", "AuthorizationHeaderMalformed") or "redirect" in text:
        text = "the bucket is in another region: set AWS_REGION"
    elif status == "416":  # The range was within the object when it was opened.
        text = "it was replaced while it was read"
    elif status:
        text = answer
    elif "TimedOut" in details:
        text = f"{server or 'the server'} did not answer in time: check it, or raise the timeout"
    elif type(error).__name__ == "PanicException":
        text = (
            "no request can be made: check that the endpoint starts with https:// or http://, and"
            f" that no credential ends with a line break ({text})"
        )
    else:
        causes = re.findall(r'(?:message: |General\(\s*)"(.*)"|(InvalidCertificate)', details)
        cause = "".join(causes[-1]) if causes else ""
        if server and "error sending request" in text:
            text = f"{server} cannot be reached ({cause or 'it broke off'}): check the endpoint"
        elif cause:
            text = f"{text}: {cause}"
    return StoreError(_harmless(text))


def _harmless(text: str) -> str:
    text = re.sub(r"(?<=://)[^/\s]*@|(?<=\S)\?\S+", "", text)
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name) and len(value.strip()) >= 8:
            text = text.replace(value.strip(), f"${name}")
    return " ".join(text.split())[:_MAX_CHARACTERS]
