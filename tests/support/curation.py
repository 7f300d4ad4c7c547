"""A brute-force reference for deduplication and decontamination, and seeded corpora for it."""

import random
import re
import unicodedata
from itertools import combinations

from pyarrow import parquet

from support.texts import write_jsonl

_LATIN_WORDS = [f"{stem}{number}" for stem in ("w", "é", "слово") for number in range(3000)]
_HAN_CHARACTERS = [chr(0x4E00 + offset) for offset in range(3000)]


def split_words(text):
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text).casefold())
    return re.findall(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+", text)


def list_ngrams(words, length):
    return [tuple(words[start : start + length]) for start in range(len(words) - length + 1)]


def find_references(text, references, ngram_length=13):
    """Return the keys of the `references` that `text` overlaps."""
    joined_words = f" {' '.join(split_words(text))} "
    return {
        key
        for key, words in references.items()
        if len(words) >= min(8, ngram_length)
        for ngram in list_ngrams(words, min(ngram_length, len(words)))
        if f" {' '.join(ngram)} " in joined_words
    }


def list_expected_removals(records, reference_texts, threshold=0.75):
    """Return the cause and the kept copy or reference of each removed record, by its key."""
    references = {key: split_words(text) for key, text in reference_texts.items()}
    removals, texts = {}, {}
    for key, record in records.items():
        if record["score"] < 1:
            removals[key] = "filtered", None
        elif matches := find_references(record["text"], references):
            removals[key] = "contaminated", min(matches)
        elif record["text"]:
            texts[key] = record["text"]
    words = {key: split_words(text) for key, text in texts.items()}
    shingles = {key: set(list_ngrams(words[key], 5)) for key in texts if len(words[key]) >= 32}
    components = {key: {key} for key in texts}
    for left, right in combinations(texts, 2):
        is_duplicate = texts[left] == texts[right]
        if threshold and left in shingles and right in shingles:
            common_count = len(shingles[left] & shingles[right])
            union_count = len(shingles[left]) + len(shingles[right]) - common_count
            is_duplicate |= common_count >= threshold * union_count
        if is_duplicate:
            merged = components[left] | components[right]
            components.update(dict.fromkeys(merged, merged))
    for key, component in components.items():
        if (kept_key := min(component)) != key:
            kind = "exact" if texts[key] == texts[kept_key] else "near"
            removals[key] = f"{kind}_duplicate", kept_key
    return removals


def generate_records(seed):
    """Return records and reference texts. No pair has a similarity between 0.65 and 0.85."""
    generator = random.Random(seed)
    references = [" ".join(generator.sample(_LATIN_WORDS, size)) for size in (40, 13, 12, 8, 7)]
    texts = ["", "", "2 + 3 = 5", "2 - 3 = 5", "2 + 3 = 5", "!?", "?!"]
    for index in range(40):
        vocabulary, separator = (_LATIN_WORDS, " ") if index % 4 else (_HAN_CHARACTERS, "")
        words = generator.sample(vocabulary, 190)
        texts.append(text := separator.join(words[:100]))
        texts += [text] * (index % 3)
        if index % 5 == 0:
            texts += [separator.join(words[2:103]).upper()] * 2
        elif index % 5 == 1:
            texts.append(separator.join(words[32:132]))
        elif index % 5 == 2:
            texts += [f"{text} ({references[index // 5 % 5].title()})"] * 2
    texts += [" ".join(references[0].split()[start:][:size]) for start, size in ((3, 12), (9, 13))]
    # Neighbours are similar, so this is one component, although its ends share nothing.
    words = generator.sample(_LATIN_WORDS, 130)
    chain = [" ".join(words[start : start + 64]) for start in range(0, 66, 2)]
    records = [{"text": text, "score": generator.randrange(8)} for text in texts]
    records += [{"text": text, "score": 1} for text in chain]
    generator.shuffle(records)
    return records, references


def write_curation_job(directory, seed):
    """Return the job's settings, and the records and reference texts by their keys."""
    records, references = generate_records(seed)
    records_by_key = {}
    for index, (source, name) in enumerate([("a", "0"), ("a", "1"), ("b", "0"), ("b", "1")]):
        (directory / source).mkdir(exist_ok=True)
        write_jsonl(directory / source / f"{name}.jsonl", part := records[index::4])
        records_by_key |= {(source, f"{name}.jsonl", i): record for i, record in enumerate(part)}
    write_jsonl(directory / "eval.jsonl", [{"id": 1, "qa": [{"q": text}]} for text in references])
    settings = {
        "sources": [{"name": source, "path": str(directory / source)} for source in "ab"],
        "filter": ["score >= 1"],
        "dedup": "near",
        "decontaminate": [str(directory / "eval.jsonl")],
    }
    return settings, records_by_key, {("eval.jsonl", i): text for i, text in enumerate(references)}


def read_removals(output):
    """Return removed.parquet in the form of `list_expected_removals`."""
    rows = [
        tuple(row.values()) for row in parquet.read_table(output / "removed.parquet").to_pylist()
    ]
    removals = {
        row[:3]: (row[3], tuple(value for value in row[4:] if value is not None) or None)
        for row in rows
    }
    assert len(removals) == len(rows)
    return removals
