"""The real `HfFileSystem`, against a stand-in for the Hub on loopback."""

import hashlib
import io
import json
import socket

import pytest
import torch
from huggingface_hub import constants

from .states import holding
from .web import Answer, Web

URL = "hf://org/model/last.safetensors"


class Hub(Web):
    """One repository with one file."""

    def __init__(self):
        super().__init__()
        self.api_calls, self.bytes_sent, self.after_download = [], 0, lambda: None
        self.options = {"endpoint": self.url, "token": False, "skip_instance_cache": True}

    def put(self, state):
        state.save(file := io.BytesIO())
        self.content, self.oid = file.getvalue(), hashlib.sha1(file.getvalue()).hexdigest()

    def answer(self, request):
        if request.path == "/org/model/resolve/main/last.safetensors":
            first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
            answer = Answer(206, self.content[first : last + 1])
            self.bytes_sent += len(answer.body)
            self.after_download()
            return answer
        self.api_calls.append(request.path)
        listing = [{"type": "file", "path": "last.safetensors", "size": len(self.content), "oid": self.oid}]
        found = {"/api/models/org/model": {"id": "org/model"}, "/api/models/org/model/tree/main": listing}
        return Answer(200, json.dumps(found[request.path]).encode()) if request.path in found else Answer(404)


@pytest.fixture
def hub(monkeypatch):
    resolve = socket.getaddrinfo

    def resolve_stand_in_only(host, port, *arguments, **options):
        assert (host, int(port)) == ("127.0.0.1", hub.server_port)
        return resolve(host, port, *arguments, **options)

    with Hub() as hub:
        monkeypatch.setattr(socket, "getaddrinfo", resolve_stand_in_only)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


def test_a_load_makes_few_api_calls_and_fetches_each_byte_once(hub):
    hub.put(saved := holding(3, 64))
    (state := holding(0, 64)).load(URL, storage_options=hub.options)
    assert torch.equal(state.data, saved.data)
    assert hub.bytes_sent == len(hub.content)
    assert hub.api_calls.count("/api/models/org/model") == 1
    assert len(hub.api_calls) <= 6  # The file takes ten requests.


def test_a_file_that_is_replaced_by_one_of_its_size_is_not_called_damaged(hub):
    hub.put(holding(3, 1))
    hub.after_download = lambda: hub.put(holding(4, 1))
    with pytest.raises(OSError, match="something is replacing the file"):
        holding(0, 1).load(URL, storage_options=hub.options)
