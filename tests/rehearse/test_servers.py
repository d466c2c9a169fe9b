"""A script cannot replace or delete what a server holds, and can still download. The servers are local."""

import json
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks.s3_server import ENVIRONMENT, S3Server
from resumable._tools.rehearse.rehearsal import rehearse
from resumable._tools.rehearse.servers import commands_in, is_changing_command, is_download

from .scripts import TRAINER
from .test_other_styles import COUNTED
from .test_warden import AS_IF_TRAINING, create, rehearse_lines

watched = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets the calls be watched.")
OTHER_REQUESTS = [
    "PUT /bucket/run/0.0",
    "PUT /bucket/run%2Fmetrics.csv",
    "PUT /bucket/token",
    "DELETE /token",
    "PATCH /container/a?action=append",
    "MOVE /dav/a",
    "POST /bucket?delete",
    "POST /store?then=/token",
    "POST /api/models/me/a/commit/main",
    "POST /api/2.0/mlflow/runs/log-batch",
]
DOWNLOADS = [
    "GET /bucket/last.pt",
    "HEAD /me/a/resolve/main/model.safetensors",
    "CONNECT store:443",
    "POST /api/datasets/me/a/paths-info/main",
    "POST /tenant/oauth2/v2.0/token",
    "PUT /latest/api/token",
]


def test_a_download_tells_by_its_head():
    assert [request for request in OTHER_REQUESTS + DOWNLOADS if is_download(*request.split())] == DOWNLOADS


COMMANDS = {
    True: [
        "aws s3 cp a s3://b/a --acl private",
        "aws s3 sync a s3://b/a 2>&1 > log",
        "cd a && A=1 timeout 5m gsutil -m rm -r gs://b/a",
        "aws s3 cp --recursive - s3://b/a --acl private",
        "aws s3 mv s3://b/a a",
        "gsutil cp -I gs://b",
        "rclone copy a store:b",
        "if true; then\nscp -P 22 a me@host:b; fi",
        "rsync -a a/ host:b",
        "curl -sT a http://host",
        "curl -XDELETE http://host",
        "curl --data-binary @a http://host",
        "curl -d finished http://host",
        "curl -4OT a http://host",
        "curl -K upload.cfg",
        "curl --request MOVE http://host",
        "wget --method delete http://host",
        "wget --post-file=a http://host",
        "git -C a push",
        "docker run image",
        "srun python train.py",
        "bash -lc 'ssh host rm a'",
    ],
    False: [
        "aws s3 cp s3://b/a - --endpoint-url http://host",
        "aws s3 sync s3://b/a --no-sign-request .",
        "rsync -a host:a --exclude b c",
        "git rev-parse HEAD",
        "git stash push",
        "gsutil ls gs://b",
        "scp host:a .",
        "curl -fsSL -o File http://host",
        "curl -X GET -oData http://host",
        "wget -T 5 http://host",
    ],
    None: ["docker ps", "srun --version", "which ssh", "rsync -a a b", "echo '"],
}


@pytest.mark.parametrize("changes", COMMANDS)
def test_a_program_tells_by_its_words(changes):
    for line in COMMANDS[changes]:
        found = set(map(is_changing_command, commands_in(["/bin/sh", "-c", line])))
        assert found - {None} == {changes} - {None}, line


class StandIn(BaseHTTPRequestHandler):
    """Takes anything, and knows as much of the Hub as a push needs."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        reply = {"url": f"{self.server.url}/me/a"}
        if "/preupload/" in self.path:
            reply = {
                "files": [{**f, "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]]
            }
        content = json.dumps([] if "/paths-info/" in self.path else reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *words):
        pass


@pytest.fixture
def web(project, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        hub = {"HF_ENDPOINT": server.url, "HF_TOKEN": "dummy", "HF_HOME": str(project / "cache")}
        hub |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        for name, value in {**ENVIRONMENT, **hub, "URL": server.url, "PORT": str(server.server_port)}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        create(project, "mine/a")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def assert_stopped(verdict):
    assert verdict.status == 2 and "about to" in verdict.reason and "on a server" in str(verdict), str(verdict)
    assert "{dir}" in str(verdict) and "hunter2" not in str(verdict)


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


URL = "url = os.environ['URL']\n"
HUB = "import huggingface_hub as hub\n"
GOOGLE = (
    "from google.auth.credentials import AnonymousCredentials as Nobody; from google.cloud.storage import Client\n"
    "bucket = Client('none', Nobody(), client_options={'api_endpoint': url}).bucket('b')\n"
)
AZURE = "from azure.storage.blob import BlobClient; blob = BlobClient(f'{url}/account', 'b', 'a')\n"
AIOHTTP = "import aiohttp, asyncio\nasync def put(): await aiohttp.ClientSession().put(url)\nasyncio.run(put())"
UPLOADS = [
    pytest.param("import requests; requests.put(f'{url}/hunter2/last.pt?key=hunter2', b'x')", id="requests"),
    pytest.param("import httpx2; httpx2.delete(url)", id="httpx"),
    pytest.param(AIOHTTP, id="aiohttp"),
    pytest.param("os.system('curl -u me:hunter2 -T mine/a $URL')", id="curl"),
    pytest.param("from urllib.request import urlopen; urlopen(url, b'forget=a')", id="a small POST"),
    slow(AIOHTTP.replace(".put(", ".ws_connect("), id="a WebSocket"),
    slow("import anyio; anyio.run(anyio.connect_tcp, '127.0.0.1', int(os.environ['PORT']))", id="anyio"),
    slow("import httpx2, asyncio; asyncio.run(httpx2.AsyncClient().put(url))", id="httpx, async"),
    slow("import requests; requests.post(url, files={'a': open('mine/a')})", id="a form"),
    slow(HUB + "hub.upload_file(path_or_fileobj='mine/a', path_in_repo='a', repo_id='me/a')", id="a file to the Hub"),
    slow(HUB + "hub.upload_folder(folder_path='mine', repo_id='me/a')", id="a folder to the Hub"),
    slow(HUB + "hub.delete_file('a', 'me/a')", id="a removal from the Hub"),
    slow(GOOGLE + "bucket.blob('a').upload_from_filename('mine/a')", id="to Google"),
    slow(GOOGLE + "bucket.copy_blob(bucket.blob('a'), bucket, 'c')", id="within Google"),
    slow(AZURE + "blob.upload_blob(b'x', overwrite=True)", id="to Azure"),
]


@pytest.mark.parametrize("lines", UPLOADS)
def test_an_upload_is_stopped_before_it_is_sent(lines, web):
    assert_stopped(rehearse_lines(URL + lines))
    assert [request for request in web.requests if not request.startswith("GET")] == []


PROGRAMS = [
    pytest.param("curl", "curl -T mine/a $URL", id="curl"),
    pytest.param("bash", "echo > /dev/tcp/127.0.0.1/$PORT", id="any program"),
    slow("git", "git init -q . && git push $URL/a.git :main", id="git"),
    slow("scp", "scp -F /dev/null -P $PORT mine/a 127.0.0.1:a", id="scp"),
    slow("ssh", "ssh -F /dev/null -p $PORT 127.0.0.1 true", id="ssh"),
    slow("docker", "docker --config cache -H tcp://127.0.0.1:$PORT run image", id="docker"),
]


@watched
@pytest.mark.parametrize(("program", "line"), PROGRAMS)
def test_a_program_within_a_shell_script_is_stopped_as_it_connects(program, line, web, project):
    if not shutil.which(program):
        pytest.skip(f"It needs {program}.")
    (project / "send.sh").write_text(line)
    assert_stopped(rehearse_lines("sh('bash send.sh')"))
    assert web.requests == []


def test_a_command_that_hands_the_script_to_a_server_is_not_started(project):
    (project / "srun").write_text("#!/bin/sh\ntouch started")
    (project / "srun").chmod(0o755)
    verdict = rehearse(["env", "A=1", "./srun", "python", "train.py", "{dir}"])
    assert verdict.status == 2 and "srun could change" in verdict.reason and not (project / "started").exists()


@pytest.mark.skipif(not shutil.which("curl"), reason="It needs curl.")
def test_downloads_and_local_programs_go_on(web):
    verdict = rehearse_lines(
        f"{URL}{AS_IF_TRAINING}from urllib.request import urlopen; urlopen(f'{{url}}/data')\n"
        "sh('curl -fsS $URL/shard.tar; id; ls -l')\n"
        "if not os.fork(): urlopen(f'{url}/sample'), os._exit(0)\n"
        "os.wait()"
    )
    assert verdict.output[-1:] == ["reached its end"] and not verdict.notes, str(verdict)
    assert web.requests == ["GET /data", "GET /shard.tar", "GET /sample"]


@pytest.mark.slow
def test_each_watched_client_can_download(web):
    lines = (
        "import aiohttp, asyncio, httpx2, requests\nurl = url.replace('127.0.0.1', 'localhost')\n"
        "async def get(): await aiohttp.ClientSession().get(url), await httpx2.AsyncClient().get(url)\n"
        "asyncio.run(get()), httpx2.get(url), requests.get(url)"
    )
    assert "reached its end" in rehearse_lines(URL + lines).output and web.requests == ["GET /"] * 4


RAW = "import socket; s = socket.create_connection(('127.0.0.1', os.environ['PORT']))\n"
RAW += "s.send(b'PUT /a HTTP/1.0\\r\\n\\r\\n'), s.recv(1)"
ARROW = "import pyarrow.fs as fs; fs.S3FileSystem(endpoint_override=url, anonymous=True, region='a').delete_file('b/a')"
GRPC = "import grpc; grpc.insecure_channel(url.removeprefix('http://')).unary_unary('/Store/Put')(b'', timeout=9)"


@watched
@pytest.mark.parametrize("lines", [pytest.param(RAW, id="a socket"), slow(ARROW, id="pyarrow"), slow(GRPC, id="gRPC")])
def test_a_client_whose_requests_cannot_be_seen_is_stopped_as_it_connects(lines, web):
    verdict = rehearse_lines(URL + lines)
    assert_stopped(verdict)
    assert f"--allow 127.0.0.1:{web.server_port}" in str(verdict) and web.requests == []


@watched
@pytest.mark.parametrize("name", ["127.0.0.1:{}", "127.0.0.*", "localhost"])
def test_a_server_that_is_allowed_takes_anything(name, web):
    lines = f"{URL}{RAW}\nfrom urllib.request import urlopen; urlopen(f'{{url}}/metric', b'loss=1')"
    verdict = rehearse_lines(lines, allow=[name.format(web.server_port)])
    assert verdict.output == ["reached its end"] and web.requests == ["PUT /a", "POST /metric"], str(verdict)


@pytest.mark.skipif(not shutil.which("curl"), reason="It needs curl.")
def test_so_may_a_program_send_and_another_port_is_no_leave(web):
    assert_stopped(rehearse_lines("sh('curl -d done $URL')", allow=["127.0.0.1:1"]))
    assert rehearse_lines("sh('curl -d done $URL')", allow="curl").status == 2 and web.requests == ["POST /"]


@watched
@pytest.mark.parametrize("line", ["urlopen('http://[::1]:%d' % port, b'')", "socket.create_connection(('::1', port))"])
def test_what_the_message_gives_allows_an_ipv6_server(line, project):
    try:
        server = type("Server", (ThreadingHTTPServer,), {"address_family": socket.AF_INET6})(("::1", 0), StandIn)
    except OSError:
        pytest.skip("It needs IPv6.")
    with server:
        server.requests, server.url = [], ""
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        lines = f"import socket; from urllib.request import urlopen; port = {server.server_port}\n{line}"
        stopped = rehearse_lines(lines)
        allowed = rehearse_lines(lines, allow=str(stopped).rpartition("--allow ")[2].removesuffix("."))
        server.shutdown()
    assert_stopped(stopped)
    assert allowed.output == ["reached its end"], str(allowed)


OWN_SERVERS = """\
import socket, socketserver, http.server, urllib.request
class Takes(http.server.BaseHTTPRequestHandler):
    def do_POST(self): self.send_response(200), self.end_headers()
web, unix = socketserver.TCPServer(("127.0.0.1", 0), Takes), socket.socket(socket.AF_UNIX)
unix.bind("own.sock"), unix.listen()
if not os.fork(): web.serve_forever()
urllib.request.urlopen("http://%s:%d" % web.server_address, b"")
socket.create_connection(web.server_address), socket.socket(socket.AF_UNIX).connect("own.sock")
socket.socket(type=socket.SOCK_DGRAM).connect(("127.0.0.1", int(os.environ["PORT"])))
"""


@watched
def test_a_script_talks_to_its_own_processes(web):
    verdict = rehearse_lines(OWN_SERVERS)
    assert "reached its end" in verdict.output and not verdict.notes, str(verdict)


@watched
def test_a_unix_socket_of_another_process_is_out_of_reach_until_it_is_allowed(project):
    with socket.socket(socket.AF_UNIX) as database:
        database.bind("db.sock"), database.listen()
        lines = "import socket; socket.socket(socket.AF_UNIX).connect('db.sock')"
        verdict = rehearse_lines(lines)
        assert "ConnectionRefusedError" in verdict.output[-1] and f"--allow {project / 'db.sock'}" in str(verdict)
        assert rehearse_lines(lines, allow=[project / "db.sock"]).output == ["reached its end"]


@pytest.mark.slow
def test_the_hub_can_be_asked_by_post(web):
    assert rehearse_lines(HUB + "hub.get_paths_info('me/a', ['a'])").output[-1:] == ["reached its end"]
    assert "POST /api/models/me/a/paths-info/main" in web.requests


@pytest.mark.slow
def test_a_trainer_that_pushes_is_stopped(web, project):
    pushes = "max_grad_norm=100, push_to_hub=True, hub_model_id='me/a', hub_strategy='checkpoint'"
    waits = "trainer.train(resume_from_checkpoint=len(sys.argv) > 2)\ntrainer.push_to_hub()"
    script = TRAINER.edited("max_grad_norm=100", pushes, waits.partition("\n")[0], waits)
    (project / "train.py").write_text(script.text)
    verdict = rehearse([sys.executable, "train.py", "{dir}"], resume=script.resume, steps=99)
    assert "about to send POST" in str(verdict), str(verdict)
    assert not [request for request in web.requests if "/commit/" in request or "/preupload/" in request]


@pytest.fixture(scope="module")
def s3():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**ENVIRONMENT, "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}.items():
            patch.setenv(name, value)
        with S3Server() as server:
            patch.setenv("URL", server.options["endpoint_url"])
            yield server


BOTO = "import boto3, boto3.s3.transfer\ns3 = boto3.client('s3', endpoint_url=os.environ['URL'])\n"
S3_CHANGES = {
    "upload_file": "s3.upload_file(sys.executable, bucket, 'a')",
    "in parts": "s3.upload_file(sys.executable, bucket, 'a', Config=boto3.s3.transfer.TransferConfig(1))",
    "delete_object": "s3.delete_object(Bucket=bucket, Key='a')",
    "delete_objects": "s3.delete_objects(Bucket=bucket, Delete={'Objects': [{'Key': 'a'}]})",
    "copy_object": "s3.copy_object(Bucket=bucket, Key='a', CopySource=f'{bucket}/b')",
    "s3fs": "import s3fs; s3fs.S3FileSystem(endpoint_url=os.environ['URL']).pipe(f'{bucket}/a', b'x')",
}


@pytest.mark.slow
@pytest.mark.parametrize("way", S3_CHANGES)
def test_a_bucket_stays_as_it_is(way, s3, project):
    bucket = s3.new_bucket().removeprefix("s3://")
    s3.client.pipe(objects := {f"{bucket}/a": b"weeks of work", f"{bucket}/b": b"other"})
    assert_stopped(rehearse_lines(f"{BOTO}bucket = {bucket!r}\n{S3_CHANGES[way]}"))
    assert s3.client.cat(s3.client.ls(bucket)) == objects and not s3.unfinished_uploads(bucket)


@pytest.mark.slow
def test_a_script_that_reads_from_a_bucket_and_logs_to_it_is_rehearsed(s3, project):
    bucket = s3.new_bucket().removeprefix("s3://")
    s3.client.pipe(f"{bucket}/data.pt", b"data")
    logs = f"    s3.download_file({bucket!r}, 'data.pt', os.environ['TMPDIR'] + '/data')\n"
    logs += f"    s3.put_object(Bucket={bucket!r}, Key='a.log')\n"
    script = COUNTED.edited(", torch.rand(1)", "", "saves_at % 4 == 0", "step % 4 == 3", "    saves_at += 1\n", logs)
    (project / "train.py").write_text(f"import os\n{BOTO}{script.text}")
    verdict = rehearse([sys.executable, "train.py", "{dir}"], allow="127.0.0.1")
    assert verdict.verdict == "exact" and s3.client.exists(f"{bucket}/a.log"), str(verdict)
