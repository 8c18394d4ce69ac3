"""Every error and warning that ReplayMesh raises."""


class Error(Exception):
    """The base of all ReplayMesh errors."""


class InvalidInput(Error, ValueError):
    """A step, setting, argument or file was refused. Nothing was changed."""


class Timeout(Error, TimeoutError):
    """A wait ran out of time. The message says what it was waiting for."""


class Closed(Error):
    """The buffer or writer was closed before or during the call."""


class Unauthorized(Error):
    """A shard refused the token."""


class ProtocolError(Error):
    """The other side sent something that this release cannot read."""


class DataWarning(UserWarning):
    """Data was dropped, evicted early or may be misread. It names the cause and the cure."""


def sentences(first: str, second: str) -> str:
    """Joins two parts of a message. The first may be a question."""
    return f"{first}{'' if first.endswith('?') else '.'} {second}"


def shown(value: object) -> str:
    """Its `repr`, which Python refuses for very long integers."""
    try:
        return repr(value)
    except ValueError:
        return "a number too long to print"
