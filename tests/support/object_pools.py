"""An empty pool on S3 or in a folder, and a way to reach its objects behind the tier's back."""

import os

from kvkeep import Store
from kvkeep.tiers.objects.storage import ROOT
from tests.support.s3_proxy import Proxy


def open_store(url, **settings):
    return Store(**{"ram": 0, "disk": "off", "pool": url, "chunk_tokens": 16, "timeout": 30, **settings})


class FolderPool:
    def __init__(self, path):
        self.url, self.path, self.root = path.as_uri(), path, path / ROOT

    def paths(self):
        return sorted(str(file.relative_to(self.root)) for file in self.root.rglob("*") if not file.is_dir())

    def get(self, path):
        return (self.root / path).read_bytes()

    def set(self, path, data):
        """None deletes it."""
        (self.root / path).unlink() if data is None else (self.root / path).write_bytes(data)


class S3Pool(Proxy):
    """A new prefix on a server, behind a proxy."""

    def __init__(self, server):
        super().__init__(server.port, prefix := f"tests/{os.urandom(4).hex()}")
        self._client = server.client(f"{prefix}/{ROOT}")

    def paths(self):
        return sorted(each["path"] for each in self._client.list().collect())

    def get(self, path):
        return bytes(self._client.get(path).bytes())

    def set(self, path, data):
        """None deletes it. Otherwise an object keeps its metadata, as it would if its bytes rotted."""
        if data is None:
            self._client.delete(path)
        else:
            self._client.put(path, data, attributes=self._client.get(path).attributes if path in self.paths() else {})

    def count(self, method):
        return sum(sent == method for sent, _ in self.requests)
