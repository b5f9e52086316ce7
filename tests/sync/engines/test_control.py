"""What the trainer's first rank makes of engines that answer in part, or not at all."""

import json
import subprocess
import sys
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from pgcollection.sync.engines.vllm_control import (
    GREETING,
    TICKETS,
    Engine,
    Greeting,
    faults_after,
    number_workers,
)


def ranks_of_workers(places, world_size=0, is_partial=False):
    """Of an engine with two workers to a replica, of which only these reach the store."""

    def greet(request):
        for place in places:
            ticket = store.add(TICKETS, 1) - 1
            store.set(GREETING.format(ticket), json.dumps(Greeting(0, place, 2, is_partial, 0, 0)))

    client = SimpleNamespace(
        init_weight_transfer_engine=greet,
        reset_prefix_cache=None,
        get_world_size=lambda: world_size,
    )
    store = dist.HashStore()
    engines = [Engine(client, 0, store, "sync", timedelta(seconds=30))]
    assert not faults_after(engines, partial(Engine.greet, host="", port=0), 30)
    return number_workers(store, engines, first_rank=8)


def test_workers_are_numbered_by_their_place_whichever_comes_first():
    assert ranks_of_workers([1, 3, 0, 2], world_size=4) == [9, 11, 8, 10]
    assert ranks_of_workers([2, 3], world_size=4, is_partial=True) == [8, 9]


@pytest.mark.parametrize(("places", "world_size"), [([], 0), ([0], 0), ([0, 1, 2], 0), ([0, 1], 4)])
def test_an_engine_is_refused_if_some_of_its_workers_cannot_connect(places, world_size):
    with pytest.raises(RuntimeError, match=f"Only {len(places)} of the workers of engine 0.*host="):
        ranks_of_workers(places, world_size)


def test_an_engine_that_never_answers_does_not_keep_the_process_from_ending():
    script = """
import datetime, time, torch.distributed as dist
from pgcollection.sync.engines.vllm_control import Engine, faults_after
engine = Engine(object(), 0, dist.HashStore(), "sync", datetime.timedelta(hours=1))
print(faults_after([engine], lambda _: time.sleep(3600), 0.1))
"""
    assert b"has not answered" in subprocess.check_output(
        [sys.executable, "-c", script], timeout=90
    )
