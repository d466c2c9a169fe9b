"""HTTP servers on loopback, whose behaviour is one method."""

import http.client
import http.server
import select
import socket
import socketserver
import ssl
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from urllib.parse import parse_qsl, urlsplit

import trustme


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))


@dataclass
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None  # The connection drops after this many bytes of the body.


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        size = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(size))
        answer = self.server.answer(request) if len(request.body) == size else None
        self.close_connection = answer is None or answer.cut_at is not None
        if answer is not None:
            self.send_response_only(answer.status)
            for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(answer.body[: answer.cut_at])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


class Web(http.server.ThreadingHTTPServer):
    """A subclass's `answer(request)` gives an `Answer`, or None to drop the connection."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # Clients may hang up.
            super().handle_error(request, address)

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class Proxy(Web):
    """Stands before an S3 server. A test replaces `rule`, which may call `forward` and may change its answer."""

    def __init__(self, server):
        super().__init__()
        self.options = {**server.options, "endpoint_url": self.url, "skip_instance_cache": True}
        self.rule, self.requests, self._port = self.forward, [], server.port

    def answer(self, request):
        self.requests.append(request)
        return self.rule(request)

    def forward(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        try:
            headers = {name: value for name, value in request.headers.items() if name != "Expect"}
            connection.request(request.method, request.target, request.body, headers)
            response = connection.getresponse()
            kept = {name.title(): value for name, value in response.getheaders()}
            for name in "Transfer-Encoding", "Connection":
                kept.pop(name, None)
            return Answer(response.status, response.read(), kept)
        finally:
            connection.close()


class Tls(socketserver.ThreadingTCPServer):
    """Speaks HTTPS before a server that speaks HTTP. It holds next to nothing, so a stall reaches the client."""

    daemon_threads = True

    def __init__(self, server, folder):
        super().__init__(("127.0.0.1", 0), None)
        authority, self._port = trustme.CA(), server.port
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(self._context)
        authority.cert_pem.write_to_path(trusted := str(folder / "authority.pem"))
        url = f"https://127.0.0.1:{self.server_address[1]}"
        self.options = {**server.options, "endpoint_url": url, "client_kwargs": {"verify": trusted}}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, request, address):
        with (
            suppress(OSError),
            self._context.wrap_socket(request, server_side=True) as client,
            socket.create_connection(("127.0.0.1", self._port)) as plain,
        ):
            while True:
                source = client if client.pending() else select.select([client, plain], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                (plain if source is client else client).sendall(data)

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
