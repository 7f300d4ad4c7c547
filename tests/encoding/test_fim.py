"""Fill-in-the-middle, checked by parsing the output and encoding its parts with `tokenizers`."""

import json
import random
import re
from collections import Counter
from itertools import groupby
from operator import itemgetter

import pytest
from support.jobs import load_backend_tokenizer, read_sequences, run_job
from support.texts import generate_documents, generate_edge_case_documents, write_jsonl
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)

import distpack
from distpack.config import PackingConfig, Source
from distpack.driver.fim_settings import apply_fim_defaults
from distpack.encoding.fim.cuts import split_into_blocks
from distpack.encoding.fim.reuse import EncodedBlocks
from distpack.encoding.fim.specs import find_safe_cut_kinds
from distpack.errors import DistpackError
from distpack.kernels.text_array import TextArray
from distpack.tokenizer.encoder import build_encoder
from distpack.tokenizer.pre_tokenization.patterns import SPLIT_PATTERNS
from distpack.tokenizer.pre_tokenization.text_batch import DOCUMENT_END, TextBatch

TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
TEXTS = [
    *generate_documents(120, seed=5, mean_words=25),
    *generate_edge_case_documents(40),
    "😀" * 300,
    "x",
    f"a {TOKENS[0]} b {TOKENS[1]}{TOKENS[2]}" * 9,
]


def save_tokenizer(backend_tokenizer, directory, tokens=TOKENS):
    """Add `tokens` as ordinary added tokens, which is how Qwen declares them."""
    backend_tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens])
    directory.mkdir(exist_ok=True)
    backend_tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    return directory


@pytest.fixture(scope="module")
def fim_tokenizer(tmp_path_factory, tokenizer):
    return save_tokenizer(load_backend_tokenizer(tokenizer), tmp_path_factory.mktemp("fim"))


@pytest.fixture
def pack_texts(tmp_path, fim_tokenizer):
    def pack(name="out", texts=TEXTS, **settings):
        defaults = {
            "tokenizer": fim_tokenizer,
            "seq_len": 64,
            "fim_rate": 1,
            "strategy": "best-fit",
        }
        inputs = None if "sources" in settings else write_jsonl(tmp_path / "in.jsonl", texts)
        result = run_job("pack", inputs, tmp_path / name, **defaults | settings)
        assert distpack.verify(tmp_path / name) == []
        return tmp_path / name, result

    return pack


def parse_example(ids, backend_tokenizer, tokens=TOKENS):
    """Return the ids before the suffix token, of the suffix, and after the middle token."""
    sentinel_ids = [backend_tokenizer.token_to_id(token) for token in tokens]
    assert [token_id for token_id in ids if token_id in sentinel_ids] == sentinel_ids
    start, suffix_index, middle_index = map(ids.index, sentinel_ids)
    assert start == 0
    return ids[1:suffix_index], ids[suffix_index + 1 : middle_index], ids[middle_index + 1 :]


def read_examples(output, split="train", body=slice(-1), tokens=TOKENS):
    """Return the parsed examples of each document that has some, by record index."""
    backend_tokenizer = load_backend_tokenizer(output)
    prefix_id, documents = backend_tokenizer.token_to_id(tokens[0]), {}
    for (_, record), group in groupby(read_sequences(output, split), itemgetter("file", "record")):
        sequences = [sequence["input_ids"] for sequence in group]
        if any(prefix_id in ids for ids in sequences):
            documents[record] = [
                parse_example(ids[body], backend_tokenizer, tokens) for ids in sequences
            ]
    return documents


def restore_text(examples, backend_tokenizer):
    ids = [i for prefix, suffix, middle in examples for i in prefix + middle + suffix]
    return backend_tokenizer.decode(ids, skip_special_tokens=False)


def test_parts_are_encoded_separately_and_restore_the_text(pack_texts, tokenizer):
    output, result = pack_texts(fim_spm_rate=0)
    reference, documents = load_backend_tokenizer(tokenizer), read_examples(output)
    for record, text in enumerate(TEXTS):
        parts = [part for pre, suf, mid in documents[record] for part in (pre, mid, suf)]
        decoded_parts = [reference.decode(part, skip_special_tokens=False) for part in parts]
        assert "".join(decoded_parts) == text
        assert [reference.encode(part).ids for part in decoded_parts] == parts
    assert result.ledger.documents == result.ledger.fim_documents == len(TEXTS)
    assert result.ledger.fim_examples == result.stats.packed_sequences > 2 * len(TEXTS)


@pytest.mark.parametrize("split", [*SPLIT_PATTERNS, None])
@pytest.mark.parametrize("added_tokens", [[], ["a-", "  "], ["e t"]])
def test_reused_blocks_give_the_ids_of_whole_parts(split, added_tokens):
    """The tokenizer is trained on the texts, so a block that splits a word changes the ids."""
    fragments = [*"aetA1 \n\r'-/.я中", "\u00a0", "\u3000", "\u0301", "'s", "  ", " ", "e t"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(fragments, k=1500)) for _ in range(8)]
    reference = Tokenizer(models.BPE())
    reference.normalizer = normalizers.NFC()
    if split:
        splitter = pre_tokenizers.Split(Regex(SPLIT_PATTERNS[split]), "isolated")
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        reference.pre_tokenizer = pre_tokenizers.Sequence([splitter, byte_level])
    else:
        reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    symbols = pre_tokenizers.ByteLevel.alphabet() if split else [*"".join(fragments), "▁"]
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=symbols, show_progress=False)
    reference.train_from_iterator(texts, trainer)
    reference.add_tokens(added_tokens)
    spec = json.loads(reference.to_str())
    encoder, documents = build_encoder(spec), TextArray.from_texts([t.encode() for t in texts])

    def encode(spans):
        return encoder.encode(TextBatch(*spans.join_texts(DOCUMENT_END)))

    blocks, _, has_safe_end = split_into_blocks(documents, 16, find_safe_cut_kinds(spec))
    encoded_blocks = EncodedBlocks.select(blocks, encode(blocks), has_safe_end)
    assert bool(len(encoded_blocks.starts)) == (added_tokens != ["e t"])
    parts, _, _ = split_into_blocks(documents, 301, 0)
    actual = encoded_blocks.encode_texts(parts, encode).tolist()
    assert actual == [reference.encode(part.decode()).ids for part in parts]


def test_spm_order_has_the_same_parts(pack_texts):
    psm = read_examples(pack_texts("psm", fim_spm_rate=0)[0])
    assert read_examples(pack_texts("spm", fim_spm_rate=1)[0]) == {
        record: [([], suffix, prefix + middle) for prefix, suffix, middle in examples]
        for record, examples in psm.items()
    }


@pytest.mark.parametrize(
    ("settings", "body"),
    [
        ({"strategy": "first-fit", "seq_len": 16}, slice(-1)),
        ({"strategy": "random", "separator": "a"}, slice(-2)),
        ({"strategy": "similar-length", "seq_len": 300, "fim_length": 40}, slice(-1)),
        ({"strategy": "auto", "bos": "b", "separator": "a", "seq_len": 24}, slice(1, -2)),
        ({"token_budget": 700}, slice(-1)),
        ({"token_budget": 9000, "format": "parquet"}, slice(-1)),
    ],
)
def test_every_sequence_is_one_whole_example(pack_texts, tokenizer, settings, body):
    output, result = pack_texts(**settings)
    reference, documents = load_backend_tokenizer(tokenizer), read_examples(output, body=body)
    assert len(documents) == result.ledger.packed_documents > 0
    for record, examples in documents.items():
        assert TEXTS[record].startswith(restore_text(examples, reference))
    cut_count = sum(restore_text(documents[i], reference) != TEXTS[i] for i in documents)
    assert cut_count == result.ledger.truncated_documents <= 2 * ("token_budget" in settings)


@pytest.mark.parametrize("settings", [{}, {"fim_rate": 0.5, "bos": "b", "sequence_multiple": 8}])
def test_phases_divide_long_documents_between_examples(pack_texts, settings):
    def list_tokens(*outputs):
        """Return the unpadded ids in document order, and the sequences that are examples."""
        sequences = [sequence for output in outputs for sequence in read_sequences(output)]
        sequences.sort(key=itemgetter("record", "offset"))
        id_lists = [s["input_ids"][: s["lengths"] - s.get("padding", 0)] for s in sequences]
        prefix_id = load_backend_tokenizer(outputs[0]).token_to_id(TOKENS[0])
        return [i for ids in id_lists for i in ids], [ids for ids in id_lists if prefix_id in ids]

    texts = [" ".join(generate_documents(40, seed=seed, mean_words=25)) for seed in range(6)]
    expected = list_tokens(pack_texts("whole", texts, **settings)[0])
    outputs = []
    for index, budget in enumerate([700, 300, 2500, 900, None]):
        phase = {"token_budget": budget, "after": outputs[-1:], "seq_len": 64 << index}
        output, result = pack_texts(f"phase{index}", texts, **settings | phase)
        outputs.append(output)
        if budget:
            token_count = result.ledger.packed_tokens
            assert token_count == pytest.approx(
                budget, abs=2 * phase["seq_len"] if settings else 128
            )
    assert list_tokens(*outputs) == expected


def test_padded_examples_stay_whole(pack_texts):
    output, _ = pack_texts(sequence_multiple=16, bos="b")
    reference, texts = load_backend_tokenizer(output), [""] * len(TEXTS)
    for sequence in read_sequences(output):
        assert sequence["lengths"] % 16 == 0
        example = parse_example(sequence["input_ids"][1 : -1 - sequence["padding"]], reference)
        texts[sequence["record"]] += restore_text([example], reference)
    assert texts == TEXTS


def test_truncation_keeps_whole_examples(pack_texts, tokenizer):
    output, result = pack_texts(overflow="truncate", fim_length=24)
    reference = load_backend_tokenizer(tokenizer)
    texts = [restore_text(examples, reference) for examples in read_examples(output).values()]
    assert all(map(str.startswith, TEXTS, texts))
    assert sum(map(str.__ne__, TEXTS, texts)) == result.ledger.truncated_documents > 0


def test_examples_of_a_long_document_nearly_fill_their_rows(pack_texts):
    _, result = pack_texts(texts=[" ".join(generate_documents(200))], seq_len=1024)
    assert result.stats.avg_efficiency > 0.96


def test_rates_and_cuts_are_uniform(pack_texts, tokenizer):
    texts = [f"{index:04}é中😀" for index in range(4000)]
    output, _ = pack_texts(texts=texts, fim_rate=0.75, fim_spm_rate=0.2)
    reference = load_backend_tokenizer(tokenizer)
    examples = [example for (example,) in read_examples(output).values()]
    assert len(examples) == pytest.approx(3000, rel=0.04)
    # With 8 cut positions, the second of two cuts is at position k with probability (2k + 1) / 64.
    cut_counts = Counter(7 - len(reference.decode(suffix)) for _, suffix, _ in examples)
    for position in range(8):
        assert cut_counts[position] / 3000 == pytest.approx((2 * position + 1) / 64, abs=0.025)
    has_prefix_fraction = sum(bool(prefix) for prefix, _, _ in examples) / len(examples)
    assert has_prefix_fraction == pytest.approx(0.8 * (7 / 8) ** 2, abs=0.03)


def test_examples_depend_only_on_the_seed_and_the_document(pack_texts):
    expected = read_examples(pack_texts("all", fim_rate=0.5)[0])
    reordered = read_examples(pack_texts("reordered", TEXTS[::-2], fim_rate=0.5)[0])
    assert {len(TEXTS) - 1 - 2 * record: examples for record, examples in reordered.items()} == {
        record: examples for record, examples in expected.items() if record % 2 == 0
    }
    reseeded = read_examples(pack_texts("reseeded", fim_rate=0.5, seed=1)[0])
    assert reseeded.keys() != expected.keys()


def test_validation_split_is_by_document(pack_texts):
    def list_records(output):
        return {sequence["record"] for sequence in read_sequences(output, "validation")}

    output, _ = pack_texts(validation=0.3)
    assert list_records(output) == list_records(pack_texts("plain", validation=0.3, fim_rate=0)[0])
    assert not list_records(output) & read_examples(output).keys()


def test_source_rate_overrides_the_job_and_spelled_tokens_stay_text(
    pack_texts, tmp_path, tokenizer
):
    path = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    sources = [{"name": "web", "path": path, "fim_rate": 0}, {"name": "code", "path": path}]
    output, result = pack_texts(sources=sources)
    reference = load_backend_tokenizer(tokenizer)
    web_ids = [i for s in read_sequences(output) if s["source"] == 0 for i in s["input_ids"]]
    eos_id = reference.token_to_id("<|endoftext|>")
    assert web_ids == [i for text in TEXTS for i in [*reference.encode(text).ids, eos_id]]
    assert result.ledger.fim_documents == len(TEXTS)


def test_longer_rows_reuse_the_cached_examples(pack_texts, tmp_path):
    def list_chunks():
        return sorted((tmp_path / "cache").glob("**/*.tokens"))

    first, result = pack_texts("first", cache=tmp_path / "cache")
    chunks = list_chunks()
    second, _ = pack_texts(
        "second", cache=tmp_path / "cache", seq_len=256, fim_length=64, separator="a"
    )
    assert list_chunks() == chunks
    assert read_examples(second, body=slice(-2)) == read_examples(first)
    pack_texts("reseeded", cache=tmp_path / "cache", seed=1)
    assert len(list_chunks()) == 2 * len(chunks)
    for seq_len, expected_length in ((256, 64), (32, 32)):
        packing, sources = PackingConfig(seq_len=seq_len, fim_rate=1), [Source("a", ("a",))]
        packing = apply_fim_defaults(packing, sources, [result.manifest.settings])
        assert packing.fim_length == expected_length


@pytest.mark.parametrize("model", ["bpe", "unigram"])
def test_run_adds_the_tokens_to_the_trained_tokenizer(tmp_path, model):
    texts = [re.sub(r"\s+", " ", text) for text in TEXTS[:120]]
    inputs, output = write_jsonl(tmp_path / "in.jsonl", texts), tmp_path / "out"
    run_job("run", inputs, output, model=model, vocab_size=500, seq_len=64, fim_rate=1)
    trained = load_backend_tokenizer(output)
    assert trained.get_vocab_size() == 500
    special_tokens = [t.content for t in trained.get_added_tokens_decoder().values() if t.special]
    assert special_tokens[-3:] == TOKENS
    assert [restore_text(e, trained) for e in read_examples(output).values()] == texts


@pytest.mark.parametrize(
    ("components", "tokens"),
    [
        ({"pre_tokenizer": pre_tokenizers.ByteLevel()}, ["▁<PRE>", "▁<SUF>", "▁<MID>"]),
        (
            {"normalizer": normalizers.Prepend(" ")},
            ["<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"],
        ),
    ],
)
def test_no_space_is_inserted_before_a_part(pack_texts, tmp_path, tokenizer, components, tokens):
    backend_tokenizer = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    for name, component in {"decoder": decoders.ByteLevel(), **components}.items():
        setattr(backend_tokenizer, name, component)
    directory = save_tokenizer(backend_tokenizer, tmp_path / "tokenizer", tokens)
    documents = read_examples(pack_texts(tokenizer=directory)[0], tokens=tokens).values()
    assert [restore_text(examples, backend_tokenizer) for examples in documents] == TEXTS


@pytest.mark.parametrize("splits_white_space", [False, True])
def test_sentencepiece_parts_keep_the_word_boundaries(pack_texts, tmp_path, splits_white_space):
    texts = [f"word{index} and another word" for index in range(50)]
    symbols = ["<|endoftext|>", "▁", *sorted(set("".join(texts)) - {" "})]
    reference = Tokenizer(models.Unigram([(symbol, -1.0) for symbol in symbols], 0))
    reference.normalizer, reference.decoder = normalizers.Strip(), decoders.Metaspace()
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit()] * splits_white_space + [pre_tokenizers.Metaspace()]
    )
    inputs = [text.replace(" ", "\n", splits_white_space) for text in texts]
    output, _ = pack_texts(texts=inputs, tokenizer=save_tokenizer(reference, tmp_path / "spm"))
    assert [restore_text(e, reference) for e in read_examples(output).values()] == texts


@pytest.mark.parametrize("output_format", ["megatron", "bin"])
def test_format_without_rows_has_one_example_for_each_document(pack_texts, output_format):
    _, result = pack_texts(format=output_format, strategy="auto")
    assert result.ledger.fim_examples == result.ledger.packed_documents == len(TEXTS)


def test_character_that_cannot_fit_names_its_record(pack_texts, tmp_path, tokenizer):
    backend_tokenizer = load_backend_tokenizer(tokenizer)
    backend_tokenizer.normalizer = normalizers.NFKC()  # expands U+FDFA to 18 characters
    directory = save_tokenizer(backend_tokenizer, tmp_path / "tokenizer")
    with pytest.raises(DistpackError, match=r"in.jsonl.* 2\b.*Increase --seq-len"):
        pack_texts(texts=["a", "b\ufdfa"], tokenizer=directory, seq_len=16)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "concat"}, "must stay in one row"),
        ({"fim_rate": 1.5}, "--fim-rate"),
        ({"fim_rate": 0, "fim_spm_rate": 1}, "no effect"),
        ({"fim_tokens": TOKENS[:2]}, "three different tokens"),
        ({"fim_tokens": [*TOKENS[:2], "a"]}, "'a' is not an added token"),
        ({"fim_tokens": [*TOKENS[:2], "<|endoftext|>"]}, "is both"),
        ({"allow_markers": TOKENS[:1]}, "--allow-markers"),
        ({"fim_length": 65}, "exceeds the row length"),
        ({"seq_len": 15}, "at least 16 tokens"),
        ({"format": "megatron", "strategy": "auto", "fim_length": 32}, "Omit --fim-length"),
        ({"task": "tokens"}, "only to text"),
    ],
)
def test_invalid_settings_are_refused_before_any_work(pack_texts, tmp_path, settings, message):
    with pytest.raises(DistpackError, match=message):
        pack_texts(**settings)
    assert not (tmp_path / "out").exists()


def test_tokenizer_without_the_tokens_is_refused(pack_texts, tokenizer):
    with pytest.raises(DistpackError, match="--fim-tokens PREFIX SUFFIX MIDDLE"):
        pack_texts(tokenizer=tokenizer)
