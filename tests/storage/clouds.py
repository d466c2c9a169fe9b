"""Stand-ins for Google Cloud Storage and Azure, with as much of each protocol as the real clients use here."""

import json
import re
from itertools import count
from urllib.parse import unquote

from .web import Answer, Web

_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class Cloud(Web):
    """One bucket. A test may set `fails`, which picks the requests to refuse."""

    def __init__(self):
        super().__init__()
        self.objects, self.versions, self._counter = {}, {}, count(1)
        self.fails = lambda request: False

    def put(self, name, data):
        self.objects[name], self.versions[name] = bytes(data), next(self._counter)

    def answer(self, request):
        return Answer(403, b"refused") if self.fails(request) else self.serve(request)

    def listing(self, prefix, delimiter):
        names = sorted(name for name in self.objects if name.startswith(prefix))
        nested = [name for name in names if delimiter and "/" in name[len(prefix) :]]
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in nested})
        return [name for name in names if name not in nested], folders

    def download(self, name, wanted, headers):
        data = self.objects[name]
        start, last = map(int, re.findall(r"\d+", wanted)) if wanted else (0, len(data) - 1)
        part = data[start : last + 1]
        return Answer(206, part, {**headers, "Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"})


class Google(Cloud):
    def __init__(self):
        super().__init__()
        self.folder = "gs://bucket/run"
        self.options = {"endpoint_url": self.url, "token": "anon", "project": "none", "skip_instance_cache": True}
        self._uploads = {}

    def _described(self, name):
        size = str(len(self.objects[name]))
        return {"kind": "storage#object", "name": name, "size": size, "generation": str(self.versions[name])}

    def serve(self, request):
        if request.path.startswith("/upload"):
            return self._upload(request)
        name, _, destination = map(unquote, request.path.partition("/o")[2].strip("/").partition("/moveTo/o/"))
        if not name:
            files, folders = self.listing(request.query.get("prefix", ""), request.query.get("delimiter"))
            return _json({"kind": "storage#objects", "items": list(map(self._described, files)), "prefixes": folders})
        if name not in self.objects:
            return Answer(404)
        if request.method == "DELETE":
            del self.objects[name]
            return Answer(204)
        if destination:
            self.put(destination, self.objects.pop(name))
            return _json(self._described(destination))
        if request.query.get("alt") == "media":
            return self.download(name, request.headers["Range"], {})
        return _json(self._described(name))

    def _upload(self, request):
        name = request.query["name"]
        if "session" not in request.query:
            self._uploads[name] = b""
            return Answer(headers={"Location": f"{self.url}{request.target}&session=1"})
        self._uploads[name] += request.body
        if request.headers["Content-Range"].endswith("*"):
            return Answer(308, headers={"Range": f"bytes=0-{len(self._uploads[name]) - 1}"})
        self.put(name, self._uploads.pop(name))
        return _json(self._described(name))


class AppendableWriter:
    """Takes the place of the gRPC stream under gcsfs's own `ZonalFile`. Opening it replaces the object."""

    def __init__(self, cloud, name):
        self._cloud, self.bucket_name, self.object_name = cloud, "bucket", name
        self._is_stream_open, self.finalized = True, False
        cloud.put(name, b"")

    async def append(self, data):
        self._cloud.objects[self.object_name] += bytes(data)

    async def flush(self):
        pass

    async def close(self, finalize_on_close):
        self._is_stream_open, self.finalized = False, finalize_on_close


class Azure(Cloud):
    def __init__(self):
        super().__init__()
        self.folder = "abfs://bucket/run"
        connection = f"AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint={self.url}/dummy"
        self.options = {"connection_string": connection, "skip_instance_cache": True}
        self._blocks = {}

    def serve(self, request):
        name, operation = unquote(request.path).removeprefix("/dummy/bucket").strip("/"), request.query.get("comp")
        if operation == "list":
            return self._list(request.query)
        if operation == "block":
            self._blocks[request.query["blockid"]] = request.body
            return Answer(201)
        if operation == "blocklist":
            self.put(name, b"".join(map(self._blocks.pop, re.findall("<Latest>(.*?)<", request.body.decode()))))
            return Answer(201)
        if request.headers["x-ms-copy-source"]:  # The destination is empty until the copy ends, which takes time.
            self.put(name, b"")
            return Answer(202, headers={"x-ms-copy-status": "pending"})
        if name and name not in self.objects:
            return Answer(404, headers={"x-ms-error-code": "BlobNotFound"})
        if request.method == "DELETE":
            del self.objects[name]
            return Answer(202)
        headers = {"ETag": f'"{self.versions.get(name)}"', "Last-Modified": _DATE, "x-ms-blob-type": "BlockBlob"}
        if request.method == "HEAD" or not name:
            return Answer(200, self.objects.get(name, b""), headers)
        return self.download(name, request.headers["x-ms-range"], headers)

    def _list(self, query):
        files, folders = self.listing(query.get("prefix", ""), query.get("delimiter"))
        blobs = "".join(
            f"<Blob><Name>{name}</Name><Properties><Etag>{self.versions[name]}</Etag><BlobType>BlockBlob</BlobType>"
            f"<Content-Length>{len(self.objects[name])}</Content-Length></Properties></Blob>"
            for name in files
        )
        prefixes = "".join(f"<BlobPrefix><Name>{name}</Name></BlobPrefix>" for name in folders)
        text = f'<EnumerationResults ContainerName="bucket"><Blobs>{blobs}{prefixes}</Blobs></EnumerationResults>'
        return Answer(200, text.encode(), {"Content-Type": "application/xml"})


def _json(value):
    return Answer(200, json.dumps(value).encode(), {"Content-Type": "application/json"})
