"""A real S3 server for tests: SeaweedFS, which `make install-seaweedfs` installs."""

import contextlib
import dataclasses
import json
import os
import secrets
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.failures.support import free_port

WEED = Path(__file__).parents[2] / "build/seaweedfs/bin/weed"
_START_SECONDS = 60
_SERVICES = ("master", "volume", "filer", "s3")


@dataclasses.dataclass(frozen=True)
class S3Server:
    endpoint: str
    access_key: str
    secret_key: str
    bucket: str
    process: subprocess.Popen
    #: A plain web server on loopback, with the objects under /buckets.
    filer: str

    @property
    def variables(self):
        """All that a client needs, for its environment or for a Secret."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
        }

    def store(self):
        """The bucket, for a test's own reads and writes."""
        return S3Store(
            self.bucket,
            aws_endpoint_url_s3=self.endpoint,
            access_key_id=self.access_key,
            secret_access_key=self.secret_key,
            client_options={"allow_http": True, "timeout": "20s"},
            retry_config={"max_retries": 0},
        )

    def keys(self, prefix=None):
        return sorted(each["path"] for each in self.store().list(prefix).collect())

    def unfinished_uploads(self):
        """The multipart uploads that are neither complete nor aborted."""
        listing = json.loads(self._ask_filer("GET", ""))["Entries"] or []
        if not any(each["FullPath"].endswith("/.uploads") for each in listing):
            return 0
        # A part that ends after the abort makes the folder again, but without the upload's key.
        uploads = json.loads(self._ask_filer("GET", ".uploads/"))["Entries"] or []
        return sum("key" in (each["Extended"] or {}) for each in uploads)

    def _ask_filer(self, method, path):
        url = f"{self.filer}/buckets/{self.bucket}/{path}"
        request = urllib.request.Request(url, None, {"Accept": "application/json"}, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=10) as response:
            return response.read()


@contextlib.contextmanager
def seaweedfs(ip="127.0.0.1", bucket="backups"):
    """A server with one empty bucket, whose S3 port is on `ip` and demands the keys.

    Its other ports ask for no key, so they stay on loopback.
    """
    assert WEED.exists(), "run `make install-seaweedfs`"
    access_key, secret_key = secrets.token_hex(10).upper(), secrets.token_hex(20)
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": access_key, "secretKey": secret_key}],
        "actions": ["Read", "Write", "List", "Tagging"],
    }
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = {name: free_port() for name in names}
    with tempfile.TemporaryDirectory(prefix="seaweedfs-") as folder:
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            *(WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-volume.max=8"),
            *("-volume.minFreeSpace=0", "-volume.preStopSeconds=0"),
            *("-s3", f"-s3.ip.bind={ip}", "-s3.config=s3.json", "-s3.port.iceberg=0"),
            *(f"-{service}.localSocket={folder}/{service}.sock" for service in ("filer", "s3")),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        # A new master waits 15 s before it makes a second volume.
        variables = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        log = Path(folder, "log")
        with (
            log.open("wb") as output,
            subprocess.Popen(
                command, cwd=folder, env=variables, stdout=output, stderr=output
            ) as process,
        ):
            try:
                endpoint = f"http://{ip}:{ports['s3.port']}"
                filer = f"http://127.0.0.1:{ports['filer.port']}"
                server = S3Server(endpoint, access_key, secret_key, bucket, process, filer)
                _make_bucket(server, log)
                yield server
            finally:
                process.kill()
                for service in _SERVICES:  # No flag moves these.
                    name = f"seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock"
                    Path("/tmp", name).unlink(missing_ok=True)


def _make_bucket(server, log):
    """Returns once the bucket has taken an object. A bucket is a folder of the filer."""
    deadline = time.monotonic() + _START_SECONDS
    while True:
        with contextlib.suppress(OSError):  # It is not up yet, or the folder is there already.
            server._ask_filer("POST", "")
        try:
            server.store().put("probe", b"probe")
            server.store().delete("probe")
            return
        except (OSError, BaseError) as error:
            is_hopeless = server.process.poll() is not None or time.monotonic() > deadline
            assert not is_hopeless, f"SeaweedFS did not start: {error}\n{log.read_text()[-3000:]}"
        time.sleep(0.1)
