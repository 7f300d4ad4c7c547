"""Runs jobs on the local runner, and reads their output with pyarrow alone."""

import json
from operator import itemgetter
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet
from tokenizers import Tokenizer

import distpack

ROOT = Path(__file__).parents[2]
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"


def run_job(command, inputs, output, **settings):
    return getattr(distpack, command)(
        inputs, output, **{"quiet": True, "runner": "local", **settings}
    )


def load_backend_tokenizer(directory):
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return tokenizer


def read_model(directory):
    return json.loads((directory / "tokenizer.json").read_bytes())["model"]


def read_rows(output, split="train"):
    def read_table(path):
        if path.suffix == ".parquet":
            return parquet.read_table(path)
        return pa.ipc.open_stream(path.read_bytes()).read_all()

    paths = sorted(output.glob(f"data/{split}-*"))
    return [row for path in paths for row in read_table(path).to_pylist()]


def read_sequences(output, split="train"):
    """Return each sequence as a dict, in input order."""
    sequences = []
    for row_index, row in enumerate(read_rows(output, split)):
        start = 0
        for index, length in enumerate(row["seq_lengths"]):
            sequence = {"row": row_index}
            for column, values in row.items():
                is_per_sequence = column.startswith("seq_")
                value = values[index] if is_per_sequence else values[start : start + length]
                sequence[column.removeprefix("seq_")] = value
            sequences.append(sequence)
            start += length
        assert start == len(row["input_ids"])
    return sorted(sequences, key=itemgetter("file", "record", "offset", "lengths"))


def reconstruct_documents(output, split="train"):
    """Return each document's ids, by (file, record)."""
    documents = {}
    for sequence in read_sequences(output, split):
        key = sequence["file"], sequence["record"]
        documents.setdefault(key, []).extend(sequence["input_ids"])
    return documents
