"""Valkey and Redis, alone or as a cluster.

redis-py's own cluster client retries and sleeps inside a call, and fails a whole pipeline for one node. Here a name
whose node is down or has moved is simply absent, and `check` brings the map of slots up to date.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import ResponseError

from kvkeep.host.memory import Bytes
from kvkeep.host.pool_url import Address, PoolUrl
from kvkeep.tiers.health import RestingError
from kvkeep.tiers.record import MissingRecordError, RecordError
from kvkeep.tiers.remote.backend import RefusedError
from kvkeep.tiers.remote.valkey_connection import Command
from kvkeep.tiers.remote.valkey_node import Node, check_files, refusal

_NAMES_A_COMMAND = 1024
"""The server runs one command at a time, so a longer one would hold up the rest of the fleet."""


class Valkey:
    """A `Backend` on one server, or on all the nodes of a cluster."""

    threads = 6, 4

    def __init__(self, url: PoolUrl, patience: float) -> None:
        check_files(url)
        self._url = url
        self._patience = patience
        self._ttl: int | None = url.options.get("ttl")
        self._expiry: Command = ("EX", self._ttl) if self._ttl else ()
        self._nodes = {address: Node(address, url, patience) for address in url.servers}
        self._owners: list[Node | None] = []
        """The node that owns each of a cluster's slots. Without a cluster, it holds just the one server."""
        self._is_closed = False

    def check(self) -> None:
        """Read the map of slots from the first node that answers, and then ping the slots' other owners."""
        problems: dict[Address, OSError] = {}
        for node in list(self._nodes.values()):
            try:
                node.ping()
                self._read_map(node)
                break
            except OSError as error:
                problems[node.address] = error
                self._nodes[node.address] = self._nodes.pop(node.address)  # The next check tries the others first.
        else:
            raise max(problems.values(), key=lambda problem: isinstance(problem, RefusedError))
        for owner in self._servers():
            try:
                if owner is not node and owner.address not in problems:
                    owner.ping()
            except OSError as error:
                problems[owner.address] = error
        for owner in self._servers():
            if owner.address in problems:
                raise problems[owner.address]
        if None in self._owners:
            raise OSError("some of the cluster's slots have no node")

    def advice(self) -> list[str]:
        found = []
        for node in self._servers():
            info = node.ask("INFO", "memory")  # Managed servers often lack CONFIG.
            facts = dict(line.partition(":")[::2] for line in _text(info).split())
            policy = facts.get("maxmemory_policy", "")
            if facts.get("maxmemory") == "0":
                found.append(
                    f"The pool's server {node.address} has no maxmemory, so it grows until its host runs out of "
                    "memory. Set maxmemory, and maxmemory-policy allkeys-lru."
                )
            elif policy == "noeviction" or (policy.startswith("volatile") and not self._ttl):
                found.append(
                    f"The pool's server {node.address} has maxmemory-policy {policy}, so it keeps nothing new once it "
                    "is full. Set maxmemory-policy allkeys-lru."
                )
        return found

    def get_pointers(self, names: Sequence[str]) -> list[bytes | None]:
        if len(self._owners) != 1:  # One command cannot span a cluster's slots.
            return self._pipeline([("GET", name) for name in names])
        batches = [("MGET", *names[at : at + _NAMES_A_COMMAND]) for at in range(0, len(names), _NAMES_A_COMMAND)]
        found = zip(batches, self._pipeline(batches), strict=True)
        return [value for batch, values in found for value in values or [None] * (len(batch) - 1)]

    def put_pointers(self, names: Sequence[str], values: Sequence[bytes]) -> None:
        self._pipeline([("SET", name, value, *self._expiry) for name, value in zip(names, values, strict=True)])

    def has(self, names: Sequence[str]) -> list[bool]:
        return list(map(bool, self._pipeline([("EXISTS", name) for name in names])))

    def touch(self, records: Sequence[str], pointers: Iterable[str]) -> None:
        if self._ttl:
            self._pipeline([("EXPIRE", name, self._ttl) for name in (*records, *pointers)])
        else:
            self._pipeline([("TOUCH", name) for name in records])

    def get_into(self, name: str, buffer: Bytes) -> int:
        with self._owner(name).connection() as connection:
            reply = connection.get_into(name, buffer)
        if isinstance(reply, int):
            return reply
        if reply is None or reply.startswith(("MOVED", "ASK")):
            raise MissingRecordError("it has been evicted or moved")
        if reply.startswith("WRONGTYPE"):
            raise RecordError("it is not a string")
        raise refusal(ResponseError(reply))

    def put(self, name: str, head: bytes, payload: Bytes) -> None:
        with self._owner(name).connection() as connection:
            connection.put(name, head, payload, ("NX", *self._expiry))

    def delete(self, names: Sequence[str]) -> None:
        self._pipeline([("UNLINK", name) for name in names])

    def close(self) -> None:
        self._is_closed = True
        for node in list(self._nodes.values()):
            node.close()

    def _servers(self) -> list[Node]:
        return [node for node in dict.fromkeys(self._owners) if node is not None]

    def _owner(self, name: Any) -> Node:
        owners = self._owners
        node = owners[key_slot(name.encode()) if len(owners) > 1 else 0] if owners else None
        if node is None:
            raise RestingError("no server is known for this name")
        return node

    def _read_map(self, node: Node) -> None:
        ranges = node.ask("CLUSTER", "SLOTS")
        if isinstance(ranges, ResponseError):
            if "cluster_enabled:1" in _text(node.ask("INFO", "cluster")):
                raise RefusedError(f"{node.address} is a cluster, and refuses CLUSTER SLOTS to this user")
            if len(self._url.servers) > 1:
                raise RefusedError(f"{node.address} is not a cluster, so it must be the only server in the URL")
            self._owners = [node]
            return
        owners: list[Node | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        for first, last, (host, port, *_), *_ in ranges:
            address = Address(_text(host).strip("?") or node.address.host, port)
            if address not in self._nodes:
                self._nodes[address] = Node(address, self._url, self._patience)
            owners[first : last + 1] = [self._nodes[address]] * (last + 1 - first)
        self._owners = owners
        # Replicas stay, since one of them may be all that is left to ask after a failover.
        replicas = {Address(_text(host), port) for _, _, _, *rest in ranges for host, port, *_ in rest if host}
        for address in replicas - self._nodes.keys():
            self._nodes[address] = Node(address, self._url, self._patience)
        for address in self._nodes.keys() - {*replicas, *self._url.servers, *(n.address for n in self._servers())}:
            self._nodes.pop(address).close()
        if self._is_closed:
            self.close()

    def _pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """Send each command to the owner of its first name, to all nodes before reading from any.

        A command that fails has None for its reply. If all of them fail, that is a fault.
        """
        shares: defaultdict[Node, list[int]] = defaultdict(list)
        problem: OSError | None = None
        for at, command in enumerate(commands):
            try:
                shares[self._owner(command[1])].append(at)
            except OSError as error:
                problem = error
        found: list[Any] = [None] * len(commands)
        answered = False
        with contextlib.ExitStack() as cleanup:
            pending = []
            for node, share in shares.items():
                try:
                    with contextlib.ExitStack() as stack:
                        connection = stack.enter_context(node.connection())
                        connection.send_all([commands[at] for at in share])
                        pending.append((cleanup.enter_context(stack.pop_all()), connection, share))
                except OSError as error:
                    problem = error
            for stack, connection, share in pending:
                try:
                    with stack:
                        for at, reply in zip(share, connection.replies(len(share)), strict=True):
                            if isinstance(reply, ResponseError):
                                problem = refusal(reply)
                            else:
                                found[at], answered = reply, True
                except OSError as error:
                    problem = error
        if problem is not None and not answered:
            raise problem
        return found


def _text(reply: object) -> str:
    return reply.decode(errors="replace") if isinstance(reply, bytes) else ""
