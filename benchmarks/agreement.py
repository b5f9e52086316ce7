"""The ranks' agreement check against a real TCPStore, with simulated ranks.

    unshare -rn sh -c 'ip link set lo up; python benchmarks/agreement.py [RANKS...]'

torch looks up the name of every connection. A network namespace keeps thousands of those queries
from your resolver, and other programs' traffic out of the byte count.

A rank is a thread with a connection of its own; the store is another process. The peer is the
store barrier that torch itself runs after each group under TORCH_DIST_INIT_BARRIER=1. The store's
CPU time is what a real job would wait for: its ranks do their own parts at the same time.
"""

import multiprocessing
import resource
import sys
import threading
import time
from datetime import timedelta

import psutil
import torch.distributed as dist
from tabulate import tabulate

from pgcollection import plan_grid
from pgcollection.grid.arguments import complete
from pgcollection.grid.options import Options
from pgcollection.groups.build import _statement
from pgcollection.ranks.agreement import Peers

TIMEOUT = timedelta(minutes=5)


def serve(pipe):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    while pipe.recv():
        pipe.send(time.process_time())


def measure(world):
    pipe, other_end = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(target=serve, args=(other_end,))
    server.start()
    port = pipe.recv()
    stores = [dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT) for _ in range(world)]
    statement = _statement(plan_grid(world), complete({}), Options())

    def check(rank, may_restart=False):
        meetings = {} if may_restart else {"all": 0}
        peers = Peers(stores[rank], rank, world, TIMEOUT, next_meetings=meetings)
        peers.agree(statement)
        with peers.all_or_none("Nothing"):
            pass

    def barrier(rank):
        dist.distributed_c10d._store_based_barrier(
            rank, stores[rank], "peer", world, TIMEOUT, TIMEOUT
        )

    def cost(work):
        threads = [threading.Thread(target=work, args=(rank,)) for rank in range(world)]
        pipe.send(True)
        cpu, wall, sent = pipe.recv(), time.perf_counter(), loopback_bytes()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        pipe.send(True)
        return pipe.recv() - cpu, time.perf_counter() - wall, (loopback_bytes() - sent) / world

    ours, peer = cost(check), cost(barrier)
    restartable = cost(lambda rank: check(rank, may_restart=True))
    pipe.send(False)
    server.join()
    return [world, *ours, peer[0], ours[0] / peer[0], restartable[0] / peer[0]]


def loopback_bytes():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    threading.stack_size(512 * 1024)
    rows = [measure(int(world)) for world in sys.argv[1:] or (256, 1024, 4096)]
    headers = ["ranks", "store CPU s", "wall s", "bytes a rank", "barrier's CPU s", "barriers"]
    headers.append("barriers, for a first build where torchrun may restart")
    print(tabulate(rows, headers, floatfmt=".4g"))
