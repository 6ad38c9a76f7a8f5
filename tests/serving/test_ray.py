"""The Ray example, on two nodes that have a cache each and no compiler."""

import pytest
from support import EXAMPLES, run_python

pytest.importorskip("ray.data")

PROGRAM = """
    import os, runpy, signal, sys
    from pathlib import Path
    import numpy as np, ray
    from ray.cluster_utils import Cluster

    folder, example = Path(sys.argv[1]), runpy.run_path(sys.argv[2])
    session = example["make_session"](folder / "model.onnx")
    images = np.random.default_rng(0).random((64, 3, 32, 32), np.float32)

    class Mortal(example["Predictor"]):
        def __call__(self, batch):
            if 24 in batch["id"] and not (folder / "killed").exists():
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    cluster = Cluster()
    try:
        for node in ("a", "b"):
            os.environ.update(OPGRAFT_CACHE_DIR=str(folder / node), CXX="none")
            small = {"num_cpus": 1, "object_store_memory": 10**8, "include_dashboard": False}
            cluster.add_node(node_ip_address="127.0.0.1", **small)
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        scores = example["predict"](session, images, Mortal)
    finally:
        ray.shutdown()
        cluster.shutdown()
    np.testing.assert_array_equal(scores, session.run(None, {"image": images})[0])
"""


@pytest.mark.slow
def test_it_equals_one_process_although_a_worker_is_killed(tmp_path):
    # Without cluster mode, Ray listens on loopback only.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_USAGE_STATS_ENABLED": 0}
    run_python(PROGRAM, tmp_path, EXAMPLES / "ray_batch.py", **settings)
    assert (tmp_path / "killed").exists()
    assert all(list((tmp_path / node).rglob("libgamma.so")) for node in "ab")
