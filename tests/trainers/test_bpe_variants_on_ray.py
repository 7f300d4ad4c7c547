"""SuperBPE and parity-aware BPE on two Ray actors, one of which is killed between merges."""

import pytest
from support.jobs import run_job

from benchmarks.faults import read_deterministic_files
from distpack.stages import word_distribution
from distpack.trainers import bpe


@pytest.mark.parametrize(("model", "module"), [("superbpe", "superbpe"), ("parity-bpe", "parity")])
def test_killed_actor_does_not_change_the_output(
    cluster, corpus, tmp_path, monkeypatch, caplog, model, module
):
    import ray

    sources = [
        {"name": path.stem, "path": path, "weight": 1 + index, "parity_ratio": 1 + index / 9}
        for index, path in enumerate(sorted(corpus.iterdir()))
    ]
    settings = {"model": model, "vocab_size": 400, "sources": sources}
    run_job("train", None, tmp_path / "local", workers=1, **settings)

    def run_merges_with_fault(workers, reducer, on_progress, *arguments):
        assert workers.world_size == 2
        actors_to_kill = workers._actors[1:]

        def kill_actor(token_count):
            if actors_to_kill:
                ray.kill(actors_to_kill.pop())

        return bpe.run_merges(workers, reducer, kill_actor, *arguments)

    monkeypatch.setattr(f"distpack.trainers.{module}.run_merges", run_merges_with_fault)
    monkeypatch.setattr("distpack.trainers.bpe._ROUNDS_PER_CALL", 2)
    monkeypatch.setattr("distpack.trainers.parity._MERGES_PER_CALL", 9)
    monkeypatch.setattr(word_distribution, "WORDS_PER_WORKER", 10**5 if module == model else 100)
    monkeypatch.setattr(word_distribution, "PHRASE_BYTES_PER_WORKER", 100)
    with ray.init(cluster.environment["RAY_ADDRESS"], logging_level="ERROR", log_to_driver=False):
        run_job("train", None, tmp_path / "ray", runner="ray", workers=2, **settings)
    assert "Worker 1 was lost" in caplog.text
    assert read_deterministic_files(tmp_path / "ray") == read_deterministic_files(
        tmp_path / "local"
    )
