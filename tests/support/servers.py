"""Real pool servers on loopback, with the means to kill, freeze and restart them."""

import contextlib
import ctypes
import fcntl
import functools
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.faults import ROOT, eventually

SERVERS = ROOT / ".venv-servers"
_libc = ctypes.CDLL(None, use_errno=True)


def program(name):
    return shutil.which(name, path=os.pathsep.join([str(SERVERS / "bin"), os.environ.get("PATH", "")]))


def valkey_program():
    return program("valkey-server") or program("redis-server")


def lacking(what):
    """In CI, only tests that need a GPU may skip."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def free_port():
    """It is left in TIME_WAIT. For a minute a server can bind it by number, and no other test is given it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as link:
        return link.connect_ex(("127.0.0.1", port)) == 0


class Server:
    """A process that listens on `port`. It starts when its `with` block does."""

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="kvkeep-server-"))
        self.process = None

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(self.command(), cwd=self.folder, stdout=log, stderr=log)
        eventually(self._listens)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def _listens(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        return is_listening(self.port)


class Valkey(Server):
    """Keywords are the server's settings, with `_` for `-`."""

    def __init__(self, **settings):
        if valkey_program() is None:
            lacking("needs valkey-server (conda-forge) or redis-server (Debian); `make test` installs one")
        super().__init__()
        self.settings = {"port": self.port, "maxmemory": "1gb", "maxmemory_policy": "allkeys-lru", **settings}
        self.url = f"valkey://127.0.0.1:{self.port}"

    def command(self):
        flags = [text for name, value in self.settings.items() for text in (f"--{name.replace('_', '-')}", str(value))]
        return [valkey_program(), "--bind", "127.0.0.1", "--save", "", *flags]

    def ask(self, *command):
        """A command's raw reply."""
        import redis

        password = self.settings.get("requirepass")
        connection = redis.Connection(
            host="127.0.0.1", port=self.port, password=password, protocol=2, socket_timeout=30
        )
        try:
            connection.send_command(*command)
            return connection.read_response()
        finally:
            connection.disconnect()


class Sentinel(Valkey):
    """Watches `masters`, each a `Valkey` by its name, and needs no other Sentinel's vote for a failover."""

    def __init__(self, masters, **settings):
        super().__init__(**settings)
        watching = []
        for name, master in masters.items():
            watching += [f"monitor {name} 127.0.0.1 {master.port} 1", f"down-after-milliseconds {name} 500"]
            watching += [f"failover-timeout {name} 2000"]
            if "requirepass" in master.settings:
                watching += [f"auth-pass {name} {master.settings['requirepass']}"]
        (self.folder / "sentinel.conf").write_text("".join(f"sentinel {line}\n" for line in watching))

    def command(self):
        program, *flags = super().command()
        return [program, "sentinel.conf", *flags, "--sentinel"]


class ValkeyCluster(contextlib.ExitStack):
    """Three nodes that share the slots. With `replica`, a fourth stands by for the first.

    With `tls`, each has a TLS port too.
    """

    def __init__(self, replica=False, tls=False, **settings):
        super().__init__()
        settings = {"cluster_enabled": "yes", "cluster_node_timeout": 1500, "repl_diskless_sync_delay": 0, **settings}
        self.nodes = [
            Valkey(cluster_port=free_port(), **({"tls_port": free_port()} if tls else {}), **settings)
            for _ in range(3 + replica)
        ]
        self.url = self.nodes[0].url

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for node in self.nodes:
                stack.enter_context(node)
            first = self.nodes[0]
            for at, (node, slots) in enumerate(
                zip(self.nodes, [(0, 5460), (5461, 10922), (10923, 16383)], strict=False)
            ):
                node.ask("CLUSTER", "ADDSLOTSRANGE", *slots)
                node.ask("CLUSTER", "SET-CONFIG-EPOCH", at + 1)
            for node in self.nodes[1:]:
                node.ask("CLUSTER", "MEET", "127.0.0.1", first.port, first.settings["cluster_port"])
            eventually(lambda: all(b"cluster_state:ok" in node.ask("CLUSTER", "INFO") for node in self.nodes))
            for replica in self.nodes[3:]:
                replica.ask("CLUSTER", "REPLICATE", first.ask("CLUSTER", "MYID"))
                eventually(lambda replica=replica: b"master_link_status:up" in replica.ask("INFO", "replication"))
                eventually(lambda: all(b"slave" in node.ask("CLUSTER", "NODES") for node in self.nodes))
            self.push(stack.pop_all())
        return self


class Mooncake(Server):
    """A master, and a second process that lends it `size` bytes. Use it inside `loopback_only`."""

    def __init__(self, size=256 << 20, lease="10s"):
        try:
            import mooncake.store
        except ImportError as error:
            lacking(f"needs the mooncake extra and Debian's libibverbs1 ({error}); `make test` installs both")
        super().__init__()
        self._program = Path(mooncake.store.__file__).with_name("mooncake_master")
        self._size, self._lease, self.lenders = size, lease, []
        self.url, self.metrics_port = f"mooncake://127.0.0.1:{self.port}", free_port()

    def command(self):
        ports = f"--rpc_port={self.port}", f"--metrics_port={self.metrics_port}"
        rest = "--rpc_thread_num=2", "--enable_metric_reporting=false", f"--default_kv_lease_ttl={self._lease}"
        return [self._program, "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1", *ports, *rest]

    def start(self):
        super().start()
        if not self.lenders and self._size:
            self.add_lender()

    def add_lender(self):
        code = (
            "import sys; from mooncake.store import MooncakeDistributedStore as Store; store = Store();"
            f"print(store.setup('127.0.0.1', 'P2PHANDSHAKE', {self._size}, 0, 'tcp', '', '127.0.0.1:{self.port}'));"
            "sys.stdin.read()"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.lenders.append(subprocess.Popen([sys.executable, "-uc", code], **pipes))
        assert self.lenders[-1].stdout.readline() == b"0\n"

    def client(self, buffer_size=16 << 20):
        """Mooncake's own client. Close it after use."""
        from mooncake.store import MooncakeDistributedStore

        client = MooncakeDistributedStore()
        assert client.setup("127.0.0.1", "P2PHANDSHAKE", 0, buffer_size, "tcp", "", f"127.0.0.1:{self.port}") == 0
        return client

    def __exit__(self, *_):
        for lender in self.lenders:
            with lender:
                lender.kill()
        super().__exit__()


_NEW_NETWORK = 0x40000000
_SET_FLAGS, _UP = 0x8914, 0x41


@contextlib.contextmanager
def loopback_only():
    """Move this thread, and all that it starts, to a network that has nothing but loopback.

    Mooncake's clients listen on every interface, with no setting against it.
    """
    with open("/proc/thread-self/ns/net") as home:
        if _libc.setns(_private_network(), _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "cannot enter the private network")
        try:
            yield
        finally:
            _libc.setns(home.fileno(), _NEW_NETWORK)


@functools.cache
def _private_network():
    """It is made once, because the threads that Mooncake's library starts stay in it."""
    if _libc.unshare(_NEW_NETWORK):
        lacking("needs a private network: run the tests as root, or under `unshare --map-root-user --net`")
    with socket.socket() as link:
        fcntl.ioctl(link, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)
