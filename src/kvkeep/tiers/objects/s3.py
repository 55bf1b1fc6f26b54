"""Objects in an S3 bucket, through obstore."""

import contextlib
import errno
import os
import re
import resource
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, cast

import numpy as np
import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from kvkeep.host.memory import Bytes
from kvkeep.host.pool_url import PoolUrl
from kvkeep.tiers.health import RestingError
from kvkeep.tiers.objects.credentials import Account, Credentials
from kvkeep.tiers.objects.storage import ROOT, Listed, Stat, path_of
from kvkeep.tiers.record import MissingRecordError
from kvkeep.tiers.remote.backend import LONGEST_CONNECT, RefusedError

_MOST_REQUESTS = 512
_LARGEST_OBJECT = 5 << 30
"""That one request can write."""
_TRANSFER_SECONDS = 30.0
"""What a record's bytes may take beyond the patience."""
_RETRIES = 4
_BACKOFF = {"init_backoff": timedelta(milliseconds=10), "max_backoff": timedelta(milliseconds=200), "base": 3}
_STATUS = re.compile(r"status: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z.]{1,48})</Code>")
_PASSING = "ExpiredToken", "TokenRefreshRequired", "RequestTimeTooSkewed", "RequestTimeout"
"""Refusals that end by themselves."""

_users: set[int] = set()
"""The process that has used obstore, if any. Its children lack obstore's threads, and their requests would hang."""


class S3:
    """A `Storage`. Once a request finds the service down or closed to it, all fail at once until a check succeeds."""

    threads = 32, 16

    def __init__(self, url: PoolUrl, patience: float) -> None:
        self.stats_at_once = min(_MOST_REQUESTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._url, self._patience = url, patience
        self._credentials: Credentials | None = None
        self._account: Account | None = None
        self._clients: tuple[S3Store, S3Store] | None = None
        """For reads and for writes."""
        self._is_up = self._is_closed = False

    def check(self) -> None:
        """Keep the credentials fresh. It sends a request only while the service seems down, since each costs money."""
        if _users - {os.getpid()}:
            raise RefusedError("S3 cannot be used in a fork of a process that has used it. Start this one with spawn")
        _users.add(os.getpid())
        if self._credentials is None or not self._is_up:
            self._credentials = Credentials()  # A file may have new keys by now.
        if (account := self._credentials.current()) != self._account:
            reading = {"read_timeout": timedelta(seconds=self._patience)}  # It would limit a whole upload.
            self._account, self._clients = account, (self._connect(account, reading), self._connect(account, {}))
        if not self._is_up and self._clients:
            with contextlib.suppress(MissingRecordError), _explaining():
                obstore.get(self._clients[0], "check")  # Unlike a HEAD, it tells a missing bucket from a missing key.
            self._is_up = True
        if self._is_closed:
            self._clients = None

    def advice(self) -> list[str]:
        return []

    def try_saving(self) -> list[str]:
        """Write, find and delete a tiny object. Returns what is wrong, as `advice` does."""
        path = path_of(os.urandom(16))
        try:
            self.put(path, b"?", np.empty(0, np.uint8), 1)
            is_found = self.stat(path) is not None
            self.delete(path)
        except OSError as error:
            return [f"Saving to {self._url} or deleting there fails ({error}). Check the bucket's policy and quota."]
        lost = f"{self._url} does not return an object's metadata, so nothing will hit. Let x-amz-meta-* through."
        return [] if is_found else [lost]

    def stat(self, path: str) -> Stat | None:
        with contextlib.suppress(MissingRecordError), self.request() as client:
            reply = obstore.get(client, path, options={"head": True})
            size, pages = reply.meta["size"], reply.attributes.get("pages", "")
            if re.fullmatch(r"[1-9][0-9]{0,5}", pages) and 0 < size <= _LARGEST_OBJECT:
                return Stat(size, int(pages), reply.meta["last_modified"].timestamp())
        return None

    def get_into(self, path: str, buffer: Bytes) -> int:
        with self.request() as client:
            reply = obstore.get(client, path)
            if reply.meta["size"] > len(buffer):
                raise MissingRecordError("a longer one has replaced it")
            body = np.frombuffer(cast("bytes", reply.bytes()), np.uint8)
        buffer[: len(body)] = body
        return len(body)

    def get_start(self, path: str, size: int) -> bytes | None:
        with contextlib.suppress(MissingRecordError), self.request() as client:
            return bytes(obstore.get_range(client, path, start=0, end=size))
        return None

    def put(self, path: str, head: bytes, payload: Bytes, pages: int) -> None:
        body = np.concatenate((np.frombuffer(head, np.uint8), payload))
        with self.request(writes=True) as client:
            obstore.put(client, path, body.data, attributes={"pages": str(pages)}, use_multipart=False)

    def delete(self, path: str) -> None:
        with contextlib.suppress(MissingRecordError), self.request(writes=True) as client:
            obstore.delete(client, path)

    def list(self) -> Iterator[Listed]:
        with self.request() as client:
            for batch in obstore.list(client, chunk_size=1000):
                yield from (Listed(each["last_modified"].timestamp(), each["size"], each["path"]) for each in batch)

    @contextlib.contextmanager
    def request(self, *, writes: bool = False) -> Iterator[S3Store]:
        """obstore's client, for one request. Its errors become OSErrors."""
        if not self._is_up or (clients := self._clients) is None:
            raise RestingError(f"{self._url} is down")
        try:
            with _explaining():
                yield clients[writes]
        except OSError as error:
            # Throttling is left to the tier's health, and credentials that may only read must go on reading.
            if isinstance(error, ConnectionError) or (error.errno == errno.EACCES and not writes):
                self._is_up = False
            raise

    def close(self) -> None:
        self._is_closed, self._clients = True, None

    def _connect(self, account: Account, options: dict[str, Any]) -> S3Store:
        given, variables = self._url.options, os.environ
        endpoint = given.get("endpoint") or variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL")
        config: Any = {
            "region": given.get("region") or variables.get("AWS_REGION") or account.region or "us-east-1",
            "endpoint": endpoint and endpoint.rstrip("/"),
            "access_key_id": account.key_id,
            "secret_access_key": account.secret,
            "session_token": account.token,
            "unsigned_payload": True,  # A record has its own checksum, which is ten times as fast.
            "disable_bulk_delete": True,  # Not every vendor has it.
        }
        client: Any = {
            "allow_http": True,
            "connect_timeout": timedelta(seconds=min(self._patience, LONGEST_CONNECT)),
            "timeout": timedelta(seconds=self._patience + _TRANSFER_SECONDS),
            "pool_idle_timeout": timedelta(seconds=15),  # S3 hangs up after 20.
            "pool_max_idle_per_host": str(self.stats_at_once),
            **options,
        }
        retry: Any = {"max_retries": _RETRIES, "backoff": _BACKOFF, "retry_timeout": timedelta(seconds=self._patience)}
        with _explaining():
            return S3Store(
                self._url.bucket,
                prefix=f"{self._url.path}/{ROOT}".lstrip("/"),
                config={name: value for name, value in config.items() if value},  # type: ignore[arg-type]
                client_options=client,
                retry_config=retry,
            )


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    """obstore's errors quote S3's reply, which may hold the key's id and the token."""
    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        raise _fault(str(error)) from None


def _fault(text: str) -> Exception:
    """Sum up one of obstore's errors by its HTTP status and S3's code."""
    status, code = (match[1] if (match := pattern.search(text)) else "" for pattern in (_STATUS, _CODE))
    answer = f"S3 answers {status} {code}".strip()
    if code == "NoSuchBucket":
        return _refusal("the bucket does not exist")
    if status == "404":
        return MissingRecordError("it has been removed")
    if "BareRedirect" in text or code in ("PermanentRedirect", "AuthorizationHeaderMalformed"):
        return _refusal("the bucket is in another region. Add ?region=NAME to the URL")
    if "InvalidCertificate" in text:
        return _refusal("the endpoint's certificate is not trusted. SSL_CERT_FILE can name its authority")
    if code == "AccessDenied":
        return _refusal(f"{answer}. The credentials need s3:GetObject, s3:PutObject, s3:DeleteObject and s3:ListBucket")
    if status in ("400", "401", "403"):
        return _refusal(answer, OSError if code in _PASSING else RefusedError)
    if status:
        return OSError(answer)
    if "TimedOut" in text:
        return ConnectionError("it does not answer")
    return ConnectionError("there is no connection") if "kind: Connect" in text else OSError("a transfer broke off")


def _refusal(message: str, kind: type[OSError] = RefusedError) -> OSError:
    error = kind(message)
    error.errno = errno.EACCES
    return error
