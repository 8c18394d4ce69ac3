"""A manifest is refused for a URL or a schedule that would fail only once a backup is due."""

import itertools

import pytest

import replaymesh as rm
from replaymesh._objects import Url
from replaymesh.model.settings.recovery import Backup, Location


def takes(reader, *arguments, **settings):
    try:
        reader(*arguments, **settings)
    except rm.InvalidInput:
        return False
    return True


def test_the_settings_take_the_urls_that_the_pod_takes():
    schemes = ("s3", "gs", "az", "https", "http", "ftp", "file", "abfs", "s3a")
    hosts = ("bucket", "host:9000", "user@host", "user:key@host", "user:k/ey@host", "")
    paths = ("", "/", "/a", "/a/", "/.a/b..c/...", "/a@b", "//", "//a", "/a//", "/./a", "/a/..")
    for scheme, host, path in itertools.product(schemes, hosts, (*paths, "/a\n")):
        url = f"{scheme}://{host}{path}"
        is_read = takes(Url.parse, url)
        assert takes(Location, url=url) == is_read, url
        is_written = is_read and not Url.parse(url).is_on_web
        assert takes(Backup, url=url, schedule="@daily") == is_written, url


def test_schedules_that_kubernetes_takes():
    for schedule in (
        "@hourly",
        " 0  * * * * ",
        "59 23 31 12 6",
        "00 09 01 01 0",
        "*/5 0-6,22-23 ? Jan-DEC mon-5",
        "5/15 1-23/2 1,15 2-nov/3 SUN,sat",
    ):
        Backup(claim_name="backups", schedule=schedule)


@pytest.mark.parametrize(
    ("message", "schedules"),
    [
        ("minute 0-59", ["60 * * * *", "0,61 * * * *", "0-60 * * * *", "*/0 * * * *", "H * * * *"]),
        ("hour 0-23", ["0 24 * * *", "0 1- * * *"]),
        ("day 1-31", ["0 0 0 * *", "0 0 32 * *", "0 0 L * *"]),
        ("month 1-12", ["0 0 * 0 *", "0 0 * 13 *", "0 0 * mon *"]),
        ("weekday 0-6", ["0 0 * * 7", "0 0 * * monday"]),
        ("five fields", ["0 * * *", "0 0 * * * *", "@reboot", "TZ=UTC 0 * * * *", "@daily\n"]),
        ("runs backwards", ["0 22-6 * * *", "0 0 * nov-2 *", "0 0 * * Sat-Sun"]),
    ],
)
def test_schedules_that_it_refuses(message, schedules):
    for schedule in schedules:
        with pytest.raises(rm.InvalidInput, match=message):
            Backup(claim_name="backups", schedule=schedule)
