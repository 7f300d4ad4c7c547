"""SuperBPE: its merges, its sample, and the ids of its tokenizers."""

import json
import random
from collections import Counter

import pytest
from support.jobs import SMOL, load_backend_tokenizer, read_model, read_sequences, run_job
from support.reference_trainers import train_reference_superwords
from support.texts import generate_documents, generate_edge_case_documents, write_jsonl
from tokenizers import Regex, pre_tokenizers

from distpack.errors import DistpackError
from distpack.stages import word_distribution
from distpack.tokenizer.encoder import build_encoder
from distpack.tokenizer.pre_tokenization.text_batch import TextBatch

PUBLISHED_PATTERN = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"
PHRASES = ["one of the best of the lot", "Answer: yes", "a a a a a a a", "[PAD] in 2024", "so so\n"]


def generate_phrases(count, seed=0):
    rng = random.Random(seed)
    documents = generate_documents(count, seed, words=40, mean_words=8)
    return [f"{rng.choice(PHRASES)} {text}{rng.choice(PHRASES)}" for text in documents]


def train_superbpe(tmp_path, texts, name="out", **settings):
    write_jsonl(inputs := tmp_path / "texts.jsonl", texts)
    settings = {"model": "superbpe", "vocab_size": 450, "transition_size": 350} | settings
    run_job("train", inputs, tmp_path / name, **settings)
    return tmp_path / name


@pytest.mark.parametrize(("workers", "max_token_length"), [(1, None), (2, None), (1, 9)])
def test_merges_equal_reference(tmp_path, monkeypatch, workers, max_token_length):
    monkeypatch.setattr(word_distribution, "PHRASE_BYTES_PER_WORKER", 100)
    monkeypatch.setattr("distpack.trainers.superbpe._SLICE_BYTES", 1000)
    texts = generate_phrases(120)
    settings = {"split": "cl100k", "max_token_length": max_token_length}
    settings["special_tokens"] = ["<|endoftext|>", "[PAD]"]
    actual = read_model(train_superbpe(tmp_path, texts, workers=workers, **settings))
    run_job("train", tmp_path / "texts.jsonl", tmp_path / "first", vocab_size=350, **settings)
    subword_model = read_model(tmp_path / "first")
    splitter = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PUBLISHED_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    phrases = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(text))
    expected, skipped_count = train_reference_superwords(
        phrases, subword_model, 450, max_token_length or 4096
    )
    assert skipped_count >= 2 and len(expected) == 100
    assert actual["merges"] == subword_model["merges"] + expected


def test_sample_follows_weights_and_seed(tmp_path):
    sources = []
    for name, weight in (("ab", 3), ("cd", 1)):
        rng = random.Random(name)
        texts = [" ".join(rng.choices(name, k=50)) for _ in range(1000)]
        write_jsonl(tmp_path / f"{name}.jsonl", texts)
        sources.append({"name": name, "path": tmp_path / f"{name}.jsonl", "weight": weight})
    settings = {"model": "superbpe", "vocab_size": 290, "transition_size": 261, "sources": sources}
    merges = []
    for index, seed in enumerate((0, 0, 1)):
        output = tmp_path / str(index)
        result = run_job("train", None, output, superword_sample="40KB", seed=seed, **settings)
        sample_bytes = int(result.summary.split("261 on ")[1].split()[0].replace(",", ""))
        assert 28_000 < sample_bytes < 42_000
        merges.append(read_model(output)["merges"][4:])
    assert merges[0] == merges[1] != merges[2]
    languages = [bool({*left + right} & {*"ab"}) for left, right in merges[0]]
    assert languages[:3] == [True] * 3 and not all(languages)


@pytest.mark.parametrize("base", [None, SMOL])
def test_ids_equal_those_of_auto_tokenizer(tmp_path, base):
    from transformers import AutoTokenizer

    settings = {"extend": base, "vocab_size": 49_300, "transition_size": None} if base else {}
    output = train_superbpe(tmp_path, generate_phrases(200), **settings)
    texts = [*generate_phrases(50, 1), *generate_edge_case_documents(200), "", "so " * 9000]
    auto_tokenizer = AutoTokenizer.from_pretrained(output, split_special_tokens=True)
    expected = auto_tokenizer(texts, add_special_tokens=False)["input_ids"]
    encoder = build_encoder(json.loads((output / "tokenizer.json").read_bytes()))
    assert encoder.fallback_reason is None
    batch = TextBatch.from_documents([text.encode() for text in texts])
    assert encoder.encode(batch).tolist() == expected
    assert [auto_tokenizer.decode(ids) for ids in expected] == texts
    assert len(auto_tokenizer.tokenize(" of the best")) < 3
    if base:
        base_vocab = AutoTokenizer.from_pretrained(base).get_vocab()
        assert base_vocab.items() <= auto_tokenizer.get_vocab().items()


def test_later_merge_that_an_earlier_one_needs_keeps_ids_exact(tmp_path):
    spec = json.loads((train_superbpe(tmp_path, ["a b"]) / "tokenizer.json").read_bytes())
    merges = [["x", "yz"], ["q", "Ġ"], ["y", "z"]]
    vocab = {token: index for token, index in spec["model"]["vocab"].items() if index < 257}
    vocab |= {left + right: 257 + rank for rank, (left, right) in enumerate(merges)}
    spec["model"] |= {"vocab": vocab, "merges": merges}
    assert build_encoder(spec).encode(TextBatch.from_documents([b"q xyz"])).tolist() == [[258, 257]]


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({}, "घर में 12345", ["घर में ", "123", "45"]),
        ({"max_digits": 1}, "a b 12", ["a b ", "1", "2"]),
        ({"split": "qwen2"}, "a b 12", ["a b ", "1", "2"]),
        ({"split_pattern": r" ?\S+", "reserved_tokens": 2}, "a b 1234", ["a b ", "123", "4"]),
    ],
)
def test_second_split_keeps_the_digit_limit_and_the_marks(tmp_path, settings, text, expected):
    tokenizer = load_backend_tokenizer(train_superbpe(tmp_path, [text], **settings))
    words = tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in words] == expected


@pytest.mark.parametrize("task", ["chat", "preference"])
def test_no_token_spans_the_end_of_a_prompt(tmp_path, task):
    output = train_superbpe(tmp_path, ["Bot\none of the best\nUser\nso so\n"] * 9)
    tokenizer = load_backend_tokenizer(output)
    assert tokenizer.encode("Bot\none of").tokens[0].startswith("BotĊone")
    (tmp_path / "chat.jinja").write_text(
        "{% for message in messages %}{{ 'Bot' if message.role == 'assistant' else 'User' }}\n"
        "{{ message.content }}{{ eos_token if message.role == 'assistant' else '\n' }}{% endfor %}"
        "{{ 'Bot\n' if add_generation_prompt else '' }}"
    )
    answers = ["one of the best", "one of é"]
    turns = [
        ("user", "so so"),
        ("assistant", answers[0]),
        ("user", "so"),
        ("assistant", answers[1]),
    ]
    record = {"messages": [{"role": role, "content": text} for role, text in turns]}
    parts = ["User\nso so\nBot\n", answers[0], "User\nso\nBot\n", answers[1]]
    if task == "preference":
        record = {"prompt": record["messages"][:1], "chosen": answers[0], "rejected": answers[1]}
        del parts[2]
    write_jsonl(tmp_path / "chats.jsonl", [record] * 2)
    settings = {"task": task, "chat_template": tmp_path / "chat.jinja", "seq_len": 64}
    run_job("pack", tmp_path / "chats.jsonl", tmp_path / "rows", tokenizer=output, **settings)
    expected_ids, expected_labels = [], []
    for part in parts:
        ids = tokenizer.encode(part).ids + [0] * (part in answers)
        expected_ids += ids
        expected_labels += ids if part in answers else [-100] * len(ids)
    actual = [(item["input_ids"], item["labels"]) for item in read_sequences(tmp_path / "rows")]
    assert actual == [(expected_ids, expected_labels)] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transition_size": 450}, "less than --vocab-size 450"),
        ({"transition_size": 100}, "at least the 257 tokens"),
        ({"model": "bpe"}, "--transition-size 350 requires --model superbpe"),
        ({"global_merges": 3}, "--global-merges 3 requires --model parity-bpe"),
    ],
)
def test_invalid_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(DistpackError, match=message):
        train_superbpe(tmp_path, ["a b"], **settings)
