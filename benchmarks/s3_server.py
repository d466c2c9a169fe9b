"""An S3 server on loopback, in a process that a test can kill.

It is SeaweedFS, a real store, where the variable SEAWEEDFS names its `weed` program, and otherwise moto.
`python -m benchmarks.s3_server COMMAND...` runs a command with a server, and with CHECKPOINTS set to a bucket on it.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import s3fs

_MOTO = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable(logging.INFO)
server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""

# Only what `options` says may count, whatever this machine has set up for AWS.
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "AWS_DEFAULT_REGION": "us-east-1",
    "no_proxy": "127.0.0.1,localhost",
}


class S3Server:
    def __init__(self):
        self.is_real = bool(os.environ.get("SEAWEEDFS"))
        self._folder = tempfile.TemporaryDirectory(prefix="s3-")
        self.process, self._ports = _start_seaweedfs(Path(self._folder.name)) if self.is_real else _start_moto()
        self.port = self._ports["s3.port"]
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{self.port}",
            "key": "dummy",
            "secret": "dummy",
            "config_kwargs": {"retries": {"total_max_attempts": 1}},
        }
        self.client = self._administrator()
        try:
            self._wait_until_it_stores()
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def _administrator(self, **config):
        options = {**self.options, "key": "admin", "config_kwargs": {**self.options["config_kwargs"], **config}}
        return s3fs.S3FileSystem(**options, skip_instance_cache=True, use_listings_cache=False)

    def _wait_until_it_stores(self):
        client = self._administrator(read_timeout=1)  # A request that comes too early may never be answered.
        deadline = time.monotonic() + 120
        while True:
            try:
                socket.create_connection(("127.0.0.1", self.port)).close()
                return _new_bucket(client)
            except OSError:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.__exit__(*exception)
        self._folder.cleanup()
        for port in self._ports.values():  # SeaweedFS has no option for where these go.
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()

    def new_bucket(self):
        return _new_bucket(self.client)

    def unfinished_uploads(self, url):
        return [upload["Key"] for upload in self.client.list_multipart_uploads(url.removeprefix("s3://"))]

    def environment(self):
        """With these, a program that passes no options finds this server."""
        settings = {f"FSSPEC_S3_{name.upper()}": self.options[name] for name in ("endpoint_url", "key", "secret")}
        return {**os.environ, **ENVIRONMENT, **settings}


def _new_bucket(client):
    name = uuid.uuid4().hex
    client.call_s3("create_bucket", Bucket=name)
    # SeaweedFS makes room for a bucket at the first write, and may fail others that come meanwhile.
    client.pipe_file(f"{name}/first", b"first")
    client.rm_file(f"{name}/first")
    return f"s3://{name}"


def _start_moto():
    process = subprocess.Popen([sys.executable, "-c", _MOTO], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return process, {"s3.port": int(process.stdout.readline())}


def _start_seaweedfs(folder):
    services = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as stack:
        ports = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in services
        }
    # An administrator's write would make a bucket that does not exist, as no other store does.
    rights = {"admin": ["Admin"], "dummy": ["Read", "Write", "List"]}
    users = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": "dummy"}], "actions": actions}
        for name, actions in rights.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": users}))
    flags = {
        **ports,
        **dict.fromkeys(["ip", "ip.bind", "s3.ip.bind", "metricsIp"], "127.0.0.1"),
        "dir": folder,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 4096,
        "volume.max": 2000,  # Each bucket takes several.
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [os.path.abspath(os.environ["SEAWEEDFS"]), "server", *(f"-{k}={v}" for k, v in flags.items())]
    with open(folder / "log", "wb") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log), ports


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    with S3Server() as server:
        status = subprocess.call(sys.argv[1:], env={**server.environment(), "CHECKPOINTS": server.new_bucket()})
    sys.exit(status)
