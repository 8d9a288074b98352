"""A real S3 server on loopback: SeaweedFS."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import Session

from tests.waiting import wait_for

WEED = shutil.which("weed", path=f"{os.environ['PATH']}:{sys.prefix}/seaweedfs/bin")
KEY_ID, SECRET = "AKIAFLEETDTESTS00000", "bucket/secret+0123456789abcdefghijklmnop"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class S3:
    def __init__(self, folder):
        folder.mkdir()
        admin = {"name": "me", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [admin]}))
        with ExitStack() as held:
            ports = {
                name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in _PORTS
            }
        flags = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.config": folder / "s3.json"}
        flags |= {"master.telemetry": "false", "s3.port.iceberg": 0, "master.volumeSizeLimitMB": 64, "volume.max": 200}
        flags |= {"master.peers": "none", "volume.minFreeSpace": "10MiB", "s3.localSocket": "", "filer.localSocket": ""}
        with (folder / "log").open("wb") as log:
            command = [WEED, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        self.port, self.url = ports["s3.port"], f"http://127.0.0.1:{ports['s3.port']}"
        self.env = {"AWS_ENDPOINT_URL": self.url, "AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
        self._client = Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            config=Config(retries={"max_attempts": 0}, proxies={}),
        )

    def make_bucket(self, name):
        def made():
            assert self._process.poll() is None
            with suppress(BotoCoreError, ClientError):
                return self._client.create_bucket(Bucket=name)

        wait_for(made)

    def keys(self, bucket):
        return [each["Key"] for each in self._client.list_objects_v2(Bucket=bucket).get("Contents", [])]

    def spoil(self, bucket, key, old, new):
        data = self._client.get_object(Bucket=bucket, Key=key)["Body"].read()
        self._client.put_object(Bucket=bucket, Key=key, Body=data.replace(old, new))

    def stop(self):
        self._process.kill()
        self._process.wait()
