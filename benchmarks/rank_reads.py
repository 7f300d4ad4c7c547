"""Measures the bytes that one loader rank reads from an S3 server in an epoch.

    python -m benchmarks.rank_reads CORPUS --tokenizer TOKENIZER

A TCP proxy counts every byte that the server sends, including HTTP headers and the manifest.
"""

import argparse
import re
import socket
import socketserver
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple, Self

import distpack
from benchmarks.servers import start_s3_server, use_loopback_environment
from distpack import storage

_ENDPOINT_PORT_PATTERN = re.compile(r"(?<=endpoint_override=127\.0\.0\.1:)\d+")


class _ProxyHandler(socketserver.BaseRequestHandler):
    server: CountingProxy

    def _forward(self, source: socket.socket, target: socket.socket) -> None:
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if target is self.request:
                    self.server.add_bytes(len(data))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            sockets = self.request, upstream
            threading.Thread(target=self._forward, args=sockets, daemon=True).start()
            self._forward(upstream, self.request)


class CountingProxy(socketserver.ThreadingTCPServer):
    """Forwards to the server of a URI from `start_s3_server`. Read through `uri` instead."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, uri: str) -> None:
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.upstream_port = int(_ENDPOINT_PORT_PATTERN.findall(uri)[0])
        self.uri = _ENDPOINT_PORT_PATTERN.sub(str(self.server_address[1]), uri)
        self.byte_count, self._lock = 0, threading.Lock()

    def add_bytes(self, byte_count: int) -> None:
        with self._lock:
            self.byte_count += byte_count

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class RankMeasurement(NamedTuple):
    byte_count: int
    token_count: int
    seconds: float


def upload_output(directory: Path, uri: str) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        location = storage.join_location(uri, *path.relative_to(directory).parts)
        storage.write_bytes(location, path.read_bytes())


def measure_rank(proxy: CountingProxy, batch_size: int, world_size: int) -> RankMeasurement:
    """Collate one epoch as rank 0, with balancing and with the loss's global token count."""
    start_count, start_time, token_count = proxy.byte_count, time.perf_counter(), 0
    collator = distpack.Collator("positions", tensors="numpy")
    for view in distpack.Loader(proxy.uri, batch_size, rank=0, world_size=world_size):
        collator(view)
        token_count += int(view.roster_rows["length"].sum())
    seconds = time.perf_counter() - start_time
    return RankMeasurement(proxy.byte_count - start_count, token_count, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--token-budget", help="limits the size of the data set, such as 50M")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    with (
        use_loopback_environment(),
        tempfile.TemporaryDirectory() as directory,
        start_s3_server() as bucket,
    ):
        settings = {name: vars(options)[name] for name in ("tokenizer", "seq_len", "token_budget")}
        distpack.pack(options.corpus, directory, runner="local", quiet=True, **settings)
        upload_output(Path(directory), bucket.format("output"))
        print("| Ranks | MB read by one rank | Fraction of a single rank's | Seconds |")
        print("|---:|---:|---:|---:|")
        single_byte_count = 0
        with CountingProxy(bucket.format("output")) as proxy:
            for world_size in (1, *options.ranks):
                runs = [
                    measure_rank(proxy, options.batch_size, world_size) for _ in range(options.runs)
                ]
                byte_count = max(run.byte_count for run in runs)
                single_byte_count = single_byte_count or byte_count
                print(
                    f"| {world_size} | {byte_count / 1e6:.2f} | "
                    f"1/{single_byte_count / byte_count:.1f} | "
                    f"{median(run.seconds for run in runs):.1f} |"
                )


if __name__ == "__main__":
    main()
