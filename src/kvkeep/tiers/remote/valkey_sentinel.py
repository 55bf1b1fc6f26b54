"""Ask the Sentinels of a Valkey or Redis server where it is now."""

import contextlib
from collections import deque
from dataclasses import replace
from typing import Any

from redis.exceptions import ResponseError

from kvkeep.host.pool_url import Address, PoolUrl
from kvkeep.tiers.remote.backend import RefusedError
from kvkeep.tiers.remote.valkey_node import Node, is_unknown, text_of, worst


class Sentinels:
    """The URL's servers, taken as Sentinels. The one that has answered last is asked first."""

    def __init__(self, url: PoolUrl, patience: float) -> None:
        self._wanted: str | None = url.options.get("master")
        self._sentinels = deque([Node(address, login, patience) for login in _logins(url)] for address in url.servers)
        """For each Sentinel, a `Node` for each way to log in to it."""
        self._nodes = [node for logins in self._sentinels for node in logins]

    def are_sentinels(self) -> bool:
        """Whether any of the servers answers as one."""
        for logins in self._sentinels:
            with contextlib.suppress(OSError):
                return not is_unknown(_ask_for_masters(logins))
        return False

    def master(self) -> Address:
        """The server that the first Sentinel to answer takes for the master."""
        problems = []
        for _ in range(len(self._sentinels)):
            logins = self._sentinels[0]
            try:
                return self._choose(logins[0].address, _ask_for_masters(logins))
            except OSError as error:
                problems.append(error)
                self.rotate()
        raise worst(problems)

    def rotate(self) -> None:
        """Ask another Sentinel next. One that is cut off from the others goes on naming an old master."""
        self._sentinels.rotate(-1)

    def close(self) -> None:
        for node in self._nodes:
            node.close()

    def _choose(self, sentinel: Address, reply: Any) -> Address:
        if is_unknown(reply):
            raise RefusedError(f"{sentinel} is not a Sentinel, so the URL takes no master option")
        if isinstance(reply, ResponseError):
            raise RefusedError(f"the Sentinel {sentinel} refuses SENTINEL MASTERS to this user")
        listed = [dict(zip(map(text_of, fields[::2]), map(text_of, fields[1::2]), strict=True)) for fields in reply]
        masters = {fields["name"]: Address(fields["ip"], int(fields["port"])) for fields in listed}
        if self._wanted is None and len(masters) == 1:
            (self._wanted,) = masters  # It stays the one, even if the Sentinels are given more to watch.
        if self._wanted in masters:
            return masters[self._wanted]
        if not masters:
            raise RefusedError(f"the Sentinel {sentinel} watches no master")
        names = ", ".join(map(ascii, sorted(masters)))
        raise RefusedError(f"the Sentinel {sentinel} watches {names}. Name one, as in valkey://{sentinel}?master=NAME")


def _logins(url: PoolUrl) -> list[PoolUrl]:
    """Sentinels have a login of their own, or their master's, or none. They have no databases."""
    options = {name: value for name, value in url.options.items() if name != "password_file"}
    anonymous = replace(url, database=0, user="", password=b"", options=options)
    if file := options.get("sentinel_password_file"):
        return [replace(anonymous, user=options.get("sentinel_user", ""), options=options | {"password_file": file})]
    return [replace(url, database=0), anonymous] if url.password or "password_file" in url.options else [anonymous]


def _ask_for_masters(logins: list[Node]) -> Any:
    """One Sentinel's reply to the first login that it accepts, which then comes first."""
    for _ in range(len(logins)):
        try:
            logins[0].ping()
            return logins[0].ask("SENTINEL", "MASTERS")
        except RefusedError as error:
            refusal = error
            logins.append(logins.pop(0))
    raise RefusedError(f"the Sentinel refuses: {refusal}. A password of its own goes in sentinel_password_file")
