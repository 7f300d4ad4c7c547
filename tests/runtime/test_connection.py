import logging

import pytest
import ray
from ray._private import auto_init_hook

from distpack.runtime import connection


def test_ray_call_after_an_interrupted_job_starts_no_cluster(monkeypatch):
    started_clusters = []
    monkeypatch.setattr(auto_init_hook, "enable_auto_connect", True)
    monkeypatch.setattr(ray, "init", lambda: started_clusters.append(True))
    monkeypatch.setattr(connection, "_start_private_cluster", lambda *_: None)
    with pytest.raises(KeyboardInterrupt), connection.connect_to_ray(None):
        raise KeyboardInterrupt
    with pytest.raises(ray.exceptions.RaySystemError, match="not been started"):
        ray.nodes()
    assert not started_clusters
    assert not logging.getLogger("ray.data.exceptions").filter(logging.makeLogRecord({}))
