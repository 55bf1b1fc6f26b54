"""Valkey and Redis, alone, behind Sentinels or as a cluster.

redis-py's own cluster client retries and sleeps inside a call, and fails a whole pipeline for one node. Here a name
whose node is down or has moved is simply absent, and `check` brings the map of slots up to date.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import ResponseError

from kvkeep.host.memory import Bytes
from kvkeep.host.pool_url import Address, PoolUrl
from kvkeep.host.sizes import format_size
from kvkeep.tiers.health import RestingError
from kvkeep.tiers.record import MissingRecordError, RecordError
from kvkeep.tiers.remote.backend import RefusedError
from kvkeep.tiers.remote.valkey_connection import Command
from kvkeep.tiers.remote.valkey_node import Node, check_files, is_unknown, refusal, text_of, worst
from kvkeep.tiers.remote.valkey_sentinel import Sentinels

_NAMES_A_COMMAND = 1024
"""The server runs one command at a time, so a longer one would hold up the rest of the fleet."""
_SIZE_LIMITS = "proto-max-bulk-len", "client-query-buffer-limit"
_LARGE_RECORD = 16 << 20
"""Twice what a chunk aims at."""
_LONGEST_LIFE = 10**12
"""Seconds. The server refuses a time that overflows its clock."""


class Valkey:
    """A `Backend` on one server, on the one that Sentinels name, or on all the nodes of a cluster."""

    threads = 6, 4
    memory: Sequence[tuple[int, int]] = ()

    def __init__(self, url: PoolUrl, patience: float, max_age: float | None = None) -> None:
        check_files(url)
        self._url = url
        self._patience = patience
        lifetimes = [min(seconds, _LONGEST_LIFE) for seconds in (url.options.get("ttl"), max_age) if seconds]
        self._expiry: Command = ("PX", math.ceil(min(lifetimes) * 1000)) if lifetimes else ()
        self._renewal: int | None = None if max_age else url.options.get("ttl")
        """The seconds that a key has left after a hit. Under `max_age` it keeps those that it had."""
        self._nodes = {address: Node(address, url, patience) for address in url.servers}
        self._owners: list[Node | None] = []
        """The node that owns each of a cluster's slots. Without a cluster, it holds just the one server."""
        self._sentinels = Sentinels(url, patience)
        self._has_sentinels = "master" in url.options or "sentinel_password_file" in url.options
        self._is_closed = False

    def check(self) -> None:
        try:
            self._connect()
        finally:
            self.memory = list(self._read_memory())

    def advice(self) -> list[str]:
        found = []
        for node in self._servers():
            facts = _memory_facts(node)
            policy = facts.get("maxmemory_policy", "")
            if facts.get("maxmemory") == "0":
                found.append(
                    f"The pool's server {node.address} has no maxmemory, so it grows until its host runs out of "
                    "memory. Set maxmemory, and maxmemory-policy allkeys-lru."
                )
            elif policy == "noeviction" or (policy.startswith("volatile") and not self._expiry):
                found.append(
                    f"The pool's server {node.address} has maxmemory-policy {policy}, so it keeps nothing new once it "
                    "is full. Set maxmemory-policy allkeys-lru."
                )
            found += _low_limits(node)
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
        if self._renewal:
            self._pipeline([("EXPIRE", name, self._renewal) for name in (*records, *pointers)])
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

    def names(self, prefix: str) -> set[str]:
        found: set[str] = set()
        for node in self._servers():
            cursor = ""
            while cursor != "0":
                reply = node.ask("SCAN", cursor or "0", "MATCH", f"{prefix}*", "COUNT", str(_NAMES_A_COMMAND))
                if isinstance(reply, ResponseError):
                    raise refusal(reply)
                cursor = text_of(reply[0])
                found.update(map(text_of, reply[1]))
        return found

    def get_start(self, name: str, size: int) -> bytes | None:
        """From version 7.2 on, the server does not count this as a use."""
        with self._owner(name).connection() as connection:
            connection.send_all([("CLIENT", "NO-TOUCH", "ON"), ("GETRANGE", name, 0, size - 1)])
            start: bytes | ResponseError = connection.replies(2)[1]
        if isinstance(start, ResponseError):
            raise refusal(start)
        return start or None

    def close(self) -> None:
        self._is_closed = True
        self._sentinels.close()
        for node in list(self._nodes.values()):
            node.close()

    def _connect(self) -> None:
        if not self._has_sentinels:
            try:
                return self._check_servers()
            except RefusedError:  # As a Sentinel does: it has no keys, no databases, and often no password.
                if self._owners or not self._sentinels.are_sentinels():
                    raise
            self._has_sentinels = True
        self._follow_master()

    def _read_memory(self) -> Iterator[tuple[int, int]]:
        for node in self._servers():
            with contextlib.suppress(OSError, KeyError, ValueError):  # It is down, or does not let this user ask.
                facts = _memory_facts(node)
                yield int(facts["used_memory"]), int(facts.get("maxmemory", 0))

    def _follow_master(self) -> None:
        """Use the server that the Sentinels name. While none of them answers, that is the one which they named last."""
        try:
            address = self._sentinels.master()
        except OSError:
            if not self._owners:
                raise
            address = self._servers()[0].address
        self._owners = [master := self._node(address)]
        self._keep_only({address})
        try:
            master.ping()
            if "role:slave" in text_of(master.ask("INFO", "replication")):
                raise OSError(f"the Sentinels name {address} as the master, but it is a replica")
        except OSError:
            self._sentinels.rotate()
            raise

    def _check_servers(self) -> None:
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
            raise worst(problems.values())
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

    def _servers(self) -> list[Node]:
        return [node for node in dict.fromkeys(self._owners) if node is not None]

    def _owner(self, name: Any) -> Node:
        owners = self._owners
        node = owners[key_slot(name.encode()) if len(owners) > 1 else 0] if owners else None
        if node is None:
            raise RestingError("no server is known for this name")
        return node

    def _node(self, address: Address, hostname: str = "") -> Node:
        if address not in self._nodes:
            self._nodes[address] = Node(address, self._url, self._patience, hostname)
        return self._nodes[address]

    def _keep_only(self, addresses: set[Address]) -> None:
        for address in self._nodes.keys() - addresses:
            self._nodes.pop(address).close()
        if self._is_closed:
            self.close()

    def _read_map(self, node: Node) -> None:
        ranges = node.ask("CLUSTER", "SLOTS")
        if isinstance(ranges, ResponseError):
            if is_unknown(ranges) and not is_unknown(node.ask("SENTINEL", "MASTERS")):
                raise RefusedError(f"{node.address} is a Sentinel")
            if "cluster_enabled:1" in text_of(node.ask("INFO", "cluster")):
                raise RefusedError(f"{node.address} is a cluster, and refuses CLUSTER SLOTS to this user")
            if len(self._url.servers) > 1:
                raise RefusedError(f"{node.address} is not a cluster, so it must be the only server in the URL")
            self._owners = [node]
            return
        owners: list[Node | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        listed = set(self._url.servers)
        for first, last, *members in ranges:
            # Replicas stay too, since one of them may be all that is left to ask after a failover.
            nodes = [self._node(*_announced(member, node.address)) for member in members]
            listed.update(each.address for each in nodes)
            owners[first : last + 1] = [nodes[0]] * (last + 1 - first)
        self._owners = owners
        self._keep_only(listed)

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


def _announced(member: list[Any], asked: Address) -> tuple[Address, str]:
    """A node's address and host name, from its entry in the map of slots. An empty address means the one asked."""
    host, port, *rest = member
    extras = list(map(text_of, rest[1])) if len(rest) > 1 else []
    hostname = dict(zip(extras[::2], extras[1::2], strict=False)).get("hostname", "")
    return Address(text_of(host).strip("?") or asked.host, port), hostname


def _memory_facts(node: Node) -> dict[str, str]:
    """From INFO, since managed servers often lack CONFIG."""
    return dict(line.partition(":")[::2] for line in text_of(node.ask("INFO", "memory")).split())


def _low_limits(node: Node) -> Iterator[str]:
    for limit in _SIZE_LIMITS:
        reply = node.ask("CONFIG", "GET", limit)
        if isinstance(reply, list) and reply and (size := int(reply[1])) < _LARGE_RECORD:
            yield (
                f"The pool's server {node.address} has a {limit} of {format_size(size)}, so it refuses any larger "
                "record. Raise it to 512mb, or lower chunk_tokens."
            )
