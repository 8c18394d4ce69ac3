"""What a ReplayBuffer does about lost data: `recovery`, `backup` and `initFrom`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from replaymesh.model.errors import InvalidInput, shown
from replaymesh.model.settings.declaration import Rule, check_rules, check_settings, setting

WAIT, START_EMPTY = "Wait", "StartEmpty"
OBJECT_NAME_PATTERN = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"

# Python and the API server both read these patterns, so they keep to what RE2 has.
_URL_PATTERN = "^(s3|gs|az|https?)://[^/]"
#: A user or a password before the host, or a query, which is where a signed URL has its key.
_CREDENTIALS_PATTERN = "://[^/]*(:.*)?@|[?]"
_ODD_PART_PATTERN = r"://.*/([.]{0,2}/|[.]{1,2}$)|[\t\r\n]"

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_WEEKDAYS = "sun|mon|tue|wed|thu|fri|sat"
#: The values of each field, as Kubernetes reads a CronJob's schedule.
_CRON_VALUES = (
    "[0-5]?[0-9]",
    "([01]?[0-9]|2[0-3])",
    "(0?[1-9]|[12][0-9]|3[01])",
    f"(0?[1-9]|1[0-2]|(?i:{_MONTHS}))",
    f"(0?[0-6]|(?i:{_WEEKDAYS}))",
)


def _cron_field(value: str) -> str:
    entry = f"([*?]|{value}(-{value})?)(/0?[1-9][0-9]{{0,8}})?"
    return f"{entry}(,{entry})*"


_SCHEDULE_PATTERN = (
    "^ *(@(yearly|annually|monthly|weekly|daily|midnight|hourly)"
    f"|{' +'.join(map(_cron_field, _CRON_VALUES))}) *$"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recovery:
    on_volume_lost: str = setting(
        "string",
        "Whether a shard whose volume is lost waits for a person, or starts on a new one.",
        WAIT,
        choices=(WAIT, START_EMPTY),
    )

    def __post_init__(self) -> None:
        check_settings(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Location:
    """Where archives are kept, and how a pod reaches them."""

    url: str | None = setting(
        "string", "In an object store, such as s3://bucket/pong.", None, max_length=1024
    )
    secret_name: str | None = setting(
        "string",
        "A Secret with the store's variables, such as AWS_ACCESS_KEY_ID.",
        None,
        pattern=OBJECT_NAME_PATTERN,
        max_length=253,
    )
    claim_name: str | None = setting(
        "string",
        "A PersistentVolumeClaim, in place of url.",
        None,
        pattern=OBJECT_NAME_PATTERN,
        max_length=253,
    )
    path: str | None = setting(
        "string", "Within the claim. Default: its root.", None, max_length=1024
    )
    pod_template: Mapping[str, Any] = setting(
        "custom", "Merged over the generated pod, whose container is named archive.", {}
    )

    def __post_init__(self) -> None:
        check_settings(self)
        if not isinstance(self.pod_template, Mapping):
            raise InvalidInput(f"podTemplate must be a mapping, got {shown(self.pod_template)}")
        check_rules(self, LOCATION_RULES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backup(Location):
    schedule: str = setting("string", "In cron's form, in UTC.", max_length=256)
    keep: int = setting(
        "integer", "How many of the newest backups stay.", 24, minimum=1, maximum=100_000
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rules(self, BACKUP_RULES)
        _check_ranges(self.schedule)


def _check_ranges(schedule: str) -> None:
    """This is no Rule, as a pattern cannot compare numbers."""
    numbers = {name: n for n, name in enumerate(_MONTHS.split("|"), 1)}
    numbers |= {name: n for n, name in enumerate(_WEEKDAYS.split("|"))}
    for text in re.findall(r"\w+-\w+", schedule):
        first, last = (numbers[e] if e in numbers else int(e) for e in text.lower().split("-"))
        if first > last:
            raise InvalidInput(f"schedule has the range {text}, which runs backwards: write two")


# No message quotes the URL, since a mistaken one may hold a password.
LOCATION_RULES = (
    Rule(
        "give either url or claimName",
        lambda place: (place.url is None) != (place.claim_name is None),
        "has(self.url) != has(self.claimName)",
    ),
    Rule(
        "url must look like s3://bucket/folder, with s3, gs or az, or for initFrom also https or"
        " http: for a volume, use claimName",
        lambda place: place.url is None or bool(re.match(_URL_PATTERN, place.url)),
        f"!has(self.url) || self.url.matches('{_URL_PATTERN}')",
    ),
    Rule(
        "url must have no user, password or query: put credentials in the Secret of secretName",
        lambda place: not re.search(_CREDENTIALS_PATTERN, place.url or ""),
        f"!has(self.url) || !self.url.matches('{_CREDENTIALS_PATTERN}')",
    ),
    Rule(
        "url must have no line break or tab, and no part that is empty, . or ..",
        lambda place: not re.search(_ODD_PART_PATTERN, place.url or ""),
        f"!has(self.url) || !self.url.matches('{_ODD_PART_PATTERN}')",
    ),
    Rule(
        "path needs claimName: a url has its path in it",
        lambda place: place.path is None or place.claim_name is not None,
        "!has(self.path) || has(self.claimName)",
    ),
    Rule(
        "path must stay within the claim",
        lambda place: ".." not in (place.path or "").split("/"),
        "!has(self.path) || !('/' + self.path + '/').contains('/../')",
    ),
)
BACKUP_RULES = (
    Rule(
        "a web server takes no backups: url must start with s3://, gs:// or az://",
        lambda backup: not (backup.url or "").startswith("http"),
        "!has(self.url) || !self.url.startsWith('http')",
    ),
    Rule(
        "schedule must be a word such as @daily, or have cron's five fields, as in 0 * * * *:"
        " minute 0-59, hour 0-23, day 1-31, month 1-12, and weekday 0-6 from Sunday",
        lambda backup: bool(re.fullmatch(_SCHEDULE_PATTERN, backup.schedule)),
        f"self.schedule.matches('{_SCHEDULE_PATTERN}')",
    ),
)
