"""Tunes on a real Ray cluster of two nodes, and kills one half way. test_ray.py runs it in isolation."""

import json
import socket
import time
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import ascmm

assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must run in a namespace with only loopback"

QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}

cluster = Cluster()
cluster.add_node(num_cpus=1, include_dashboard=False, _system_config=QUICK_TO_NOTICE, object_store_memory=80 << 20)
doomed = cluster.add_node(num_cpus=1, object_store_memory=80 << 20)


def progress(ended, total, line):
    if ended == total // 2:
        cluster.remove_node(doomed, allow_graceful=False)
        # Its actor outlives it for a moment, and could finish the next wave, which waits for this call.
        while all(node["Alive"] for node in ray.nodes()):
            time.sleep(0.05)


outcome = ascmm.tune([(m, 64, 64) for m in range(1, 13)], ray=cluster.address, trials=2, progress=progress)
Path("outcome.json").write_text(json.dumps(outcome.to_dict()))
cluster.shutdown()
