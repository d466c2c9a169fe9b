"""A real S3 server on loopback, in a process that a test can kill."""

import subprocess
import sys
import uuid

import s3fs

_SERVE = """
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
    "no_proxy": "127.0.0.1",
}


class S3Server:
    def __init__(self):
        self.process = subprocess.Popen([sys.executable, "-c", _SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        endpoint = f"http://127.0.0.1:{int(self.process.stdout.readline())}"
        self.options = {
            "endpoint_url": endpoint,
            "key": "dummy",
            "secret": "dummy",
            "config_kwargs": {"retries": {"total_max_attempts": 1}},
        }
        self.client = s3fs.S3FileSystem(**self.options, skip_instance_cache=True, use_listings_cache=False)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.__exit__(*exception)

    def new_bucket(self):
        name = uuid.uuid4().hex
        self.client.mkdir(name)
        return f"s3://{name}"

    def unfinished_uploads(self, url):
        return [upload["Key"] for upload in self.client.list_multipart_uploads(url.removeprefix("s3://"))]
