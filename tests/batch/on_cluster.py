"""Runs `python ARGS` against a Ray cluster whose second node claims to have four GPUs."""

import os
import subprocess
import sys

from ray.cluster_utils import Cluster

from tests.batch.fake_batch import use_fake_engines

if __name__ == "__main__":
    use_fake_engines()
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token")
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=1, include_dashboard=False)
        cluster.add_node(num_cpus=1, num_gpus=4)
        environment = {**os.environ, "RAY_ADDRESS": cluster.address}
        sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], env=environment))
    finally:
        cluster.shutdown()
