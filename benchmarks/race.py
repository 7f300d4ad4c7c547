"""Times distpack and the fastest peer library of each job in alternation, and prints a table.

Both sides are whole processes. distpack runs with default settings, and with no cluster unless the
race's name ends in "on Ray". It then joins a running cluster of two CPUs.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import peers
from benchmarks.corpus_store import CorpusStore
from benchmarks.measure import (
    OUTPUT_PLACEHOLDER,
    Command,
    Measurement,
    aggregate_measurements,
    build_distpack_command,
    measure_command,
)
from benchmarks.servers import DISTPACK_COMMAND, Cluster, use_loopback_environment

HUB_IDS = {
    "GPT-2": "openai-community/gpt2",
    "BERT": "google-bert/bert-base-uncased",
    "T5": "google-t5/t5-small",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
CORPUS_NAMES = ("prose", "code", "cjk", "short", "unseen", "1mb")

# Called only for the selected races, because it may generate a corpus or download a tokenizer.
type CommandFactory = Callable[[], Command]


class Race(NamedTuple):
    """With `stage`, distpack's time without start-up is the time of that stage alone."""

    name: str
    build_command: CommandFactory
    peer_factories: dict[str, CommandFactory]
    stage: str | None = None
    uses_cluster: bool = False


@cache
def download_tokenizer(name: str) -> str:
    """Return the local directory of the tokenizer `HUB_IDS[name]`."""
    from huggingface_hub import snapshot_download

    return snapshot_download(HUB_IDS[name], allow_patterns=["*.json", "*.txt"])


def iter_races(corpora: CorpusStore, tokenizers1_python: str | None) -> Iterator[Race]:
    @cache
    def get_tokenizer_directory(name: str) -> str:
        if name in HUB_IDS:
            return download_tokenizer(name)
        directory = str(corpora.scratch_directory / name)
        arguments = [corpora.get_directory("prose"), "-o", directory, "--split", name]
        measure_command([*DISTPACK_COMMAND, "train", *arguments, "--vocab-size", 100_000])
        return directory

    def build_peer_command(peer_name: str, corpus: str, argument: str | None = None) -> Command:
        if argument in (*HUB_IDS, "cl100k"):
            argument = get_tokenizer_directory(argument)
            if not peer_name.startswith("trl_"):
                argument += "/tokenizer.json"
        python = tokenizers1_python if peer_name == "tokenizers1" else sys.executable
        arguments = [peer_name, corpora.get_directory(corpus), OUTPUT_PLACEHOLDER]
        return [python, peers.__file__, *arguments, *filter(None, [argument])]

    def build_train_command(corpus: str, *options: object) -> Command:
        options = ("--vocab-size", peers.VOCAB_SIZE, *options)
        return build_distpack_command("train", corpora.get_directory(corpus), *options)

    def build_pack_command(corpus: str, tokenizer_name: str, *options: object) -> Command:
        tokenizer = get_tokenizer_directory(tokenizer_name)
        options = ("--tokenizer", tokenizer, "--seq-len", peers.SEQ_LEN, *options)
        return build_distpack_command("pack", corpora.get_directory(corpus), *options)

    def build_python_pack_command(corpus: str) -> Command:
        program = (
            "import distpack, sys; "
            f"distpack.pack(*sys.argv[1:3], tokenizer=sys.argv[3], seq_len={peers.SEQ_LEN})"
        )
        arguments = [corpora.get_directory(corpus), OUTPUT_PLACEHOLDER, download_tokenizer("GPT-2")]
        return [sys.executable, "-c", program, *arguments]

    for corpus in CORPUS_NAMES:
        race = Race(
            f"BPE training, {corpus}",
            partial(build_train_command, corpus, "--split", "gpt2"),
            {"gigabpe": partial(build_peer_command, "gigabpe", f"{corpus} plain")},
        )
        yield race
        if corpus == "code":
            yield race._replace(name=f"{race.name} on Ray", uses_cluster=True)
    for corpus in (*CORPUS_NAMES, "prose zst", "prose parquet"):
        race = Race(
            f"Packing, {corpus}",
            partial(build_pack_command, corpus, "GPT-2"),
            {"gigatoken + TRL": partial(build_peer_command, "gigatoken_trl", corpus, "GPT-2")},
        )
        yield race
        if corpus == "code":
            yield race._replace(name=f"{race.name} on Ray", uses_cluster=True)
        if corpus == "prose":
            build_command = partial(build_python_pack_command, corpus)
            yield race._replace(name="Packing from Python, prose", build_command=build_command)
    bpe_peer_names = ["gigatoken", "snaptokens"]
    for tokenizer_name, corpus, peer_names in (
        ("GPT-2", "prose", bpe_peer_names),
        ("GPT-2", "code", bpe_peer_names),
        ("cl100k", "prose", bpe_peer_names),
        ("cl100k", "code", bpe_peer_names),
        ("BERT", "prose", ["nanotoken"]),
        ("T5", "prose", []),
    ):
        if names := peer_names + ["tokenizers1"] * bool(tokenizers1_python):
            yield Race(
                f"{tokenizer_name} encoding, {corpus}",
                partial(build_pack_command, corpus, tokenizer_name),
                {name: partial(build_peer_command, name, corpus, tokenizer_name) for name in names},
                stage="encode",
            )
    yield Race(
        "Two workers, code × 2",
        partial(build_pack_command, "code × 2", "GPT-2"),
        {"one worker": partial(build_pack_command, "code × 2", "GPT-2", "--workers", 1)},
    )
    for model_name in ("WordPiece", "WordLevel"):
        yield Race(
            f"{model_name} training, prose100",
            partial(build_train_command, "prose100", "--model", model_name.lower()),
            {"tokenizers 0.23": partial(build_peer_command, "tokenizers", "prose100", model_name)},
        )
    yield Race(
        "Unigram training, prose100",
        partial(build_train_command, "prose100", "--model", "unigram"),
        {"sentencepiece": partial(build_peer_command, "sentencepiece", "prose100 plain")},
    )
    build_chat_command = partial(
        build_pack_command, "chats", "SmolLM2", "--task", "chat", "--overflow", "truncate"
    )
    yield Race(
        "Chat packing, short chats",
        build_chat_command,
        {"TRL": partial(build_peer_command, "trl_chat", "chats", "SmolLM2")},
    )
    long_chat_options = ("--task", "chat", "--seq-len", peers.LONG_CHAT_SEQ_LEN)
    yield Race(
        "Chat packing, 500 turns",
        partial(build_pack_command, "long chats", "SmolLM2", *long_chat_options),
        {"TRL": partial(build_peer_command, "trl_long_chat", "long chats", "SmolLM2")},
    )
    preference_options = ("--task", "preference", "--overflow", "drop")
    yield Race(
        "Preference packing",
        partial(build_pack_command, "preferences", "SmolLM2", *preference_options),
        {"TRL": partial(build_peer_command, "trl_preference", "preferences", "SmolLM2")},
    )
    for job_name, build_command in {
        "pack, 1mb": partial(build_pack_command, "1mb", "GPT-2"),
        "pack, prose": partial(build_pack_command, "prose", "GPT-2"),
        "pack, chats": build_chat_command,
        "train, prose": partial(build_train_command, "prose"),
    }.items():
        yield Race(
            f"Local runner, {job_name}",
            partial(build_command, "--runner", "local"),
            {"Ray runner": partial(build_command, "--runner", "ray")},
        )


def _format_comparison(distpack_seconds: float, peer_seconds: float) -> str:
    return f"{distpack_seconds:.1f} | {peer_seconds:.1f} | {peer_seconds / distpack_seconds:.2f}×"


def run_race(race: Race, cluster: Cluster | None, run_count: int) -> str:
    """Return the table row that compares distpack with the fastest peer of `race`."""
    factories = {"distpack": race.build_command, **race.peer_factories}
    commands = {name: build_command() for name, build_command in factories.items()}
    measurements: dict[str, list[Measurement]] = {name: [] for name in commands}
    for _ in range(run_count):
        for name, command in commands.items():
            measurements[name].append(measure_command(command, cluster))
    results = {name: aggregate_measurements(runs) for name, runs in measurements.items()}
    print(f"{race.name}: {results}", file=sys.stderr)
    work_seconds = {
        name: result.stage_seconds.get(race.stage or "", result.work_seconds)
        for name, result in results.items()
    }
    peer_name, result = min(race.peer_factories, key=work_seconds.__getitem__), results["distpack"]
    total_cells = _format_comparison(result.total_seconds, results[peer_name].total_seconds)
    cells = [
        race.name,
        peer_name,
        "| |" if race.stage else total_cells,
        _format_comparison(work_seconds["distpack"], work_seconds[peer_name]),
        f"{max(result.driver_memory_gb, result.worker_memory_gb):.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="the output directory of benchmarks.corpora")
    parser.add_argument(
        "--tokenizers1",
        metavar="PYTHON",
        help="an interpreter with tokenizers 1.x and orjson; without it, that peer is excluded",
    )
    parser.add_argument("--only", default="", help="a regular expression that selects race names")
    parser.add_argument("--runs", type=int, default=3, help="runs of each command (default: 3)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        corpora = CorpusStore(options.corpora, Path(scratch_directory))
        all_races = iter_races(corpora, options.tokenizers1)
        races = [race for race in all_races if re.search(options.only, race.name)]
        if not races:
            parser.error(f"--only {options.only!r} matches no race")
        measure_command([*DISTPACK_COMMAND, "compile"])
        print(
            "| Job | Peer | Ours, s | Peer, s | Ratio | Ours without start-up | Peer | Ratio | GB |"
        )
        print("|---|---|" + "---:|" * 7)
        for race in races:
            with Cluster(2) if race.uses_cluster else nullcontext() as cluster:
                if cluster:  # Ray Data starts two internal actors on its first use in a cluster
                    arguments = (corpora.get_directory("1mb"), "--vocab-size", 300, "--seq-len", 64)
                    measure_command(build_distpack_command("run", *arguments), cluster)
                print(run_race(race, cluster, options.runs), flush=True)


if __name__ == "__main__":
    with use_loopback_environment():
        main()
