"""Seeded text in several scripts, and text made of Unicode and special-token edge cases."""

import json
import random
from itertools import accumulate

from hypothesis import strategies

SCRIPTS = [
    "etaoinshrdlucmwfgypb",
    "etaoinsrETAéüßçñ",
    "оеаинтсрвлкмДП",
    "कखगनमरसािीुे्ं",
    "的一是不了人我在有他这中",
    "0123456789",
]
WORD_SEPARATORS = [" "] * 14 + [
    ", ",
    ". ",
    "\n",
    "\n\n",
    "  ",
    "'s ",
    "'LL ",
    "\t",
    " 😀",
    "_",
    "!\r\n",
    "-",
]
EDGE_CASE_FRAGMENTS = [
    *"aAb1 \n\r\t'.,/_-<>|é\u0301\u0323\u00a0\u2028",
    *"\u3000\u200d\ufeff\0\x7f\x85ſKİßﬁ①中한\u1112\u1161▁😀",
    *(
        "'s",
        "'RE",
        "  ",
        "123",
        "</s>",
        "<|endoftext|>",
        "[SEP]",
        "<mask>",
        "<0x41>",
        "<unk>",
        "##",
    ),
]
edge_case_text = strategies.lists(
    strategies.sampled_from(EDGE_CASE_FRAGMENTS) | strategies.characters(codec="utf-8"), max_size=30
).map("".join)


def generate_documents(count, seed=0, words=3000, mean_words=60):
    lexicon_rng, rng = random.Random(0), random.Random(seed)
    lexicon = [
        "".join(lexicon_rng.choices(script, k=lexicon_rng.randint(1, 9)))
        for script in lexicon_rng.choices(SCRIPTS, [8, 3, 2, 1, 1, 1], k=words)
    ]
    weights = list(accumulate(1 / rank for rank in range(1, words + 1)))

    def generate_document():
        size = 1 + int(rng.expovariate(1 / mean_words))
        sampled_words = rng.choices(lexicon, cum_weights=weights, k=size)
        return "".join(word + rng.choice(WORD_SEPARATORS) for word in sampled_words)

    return [generate_document() for _ in range(count)]


def generate_edge_case_documents(count, seed=0):
    rng = random.Random(seed)

    def generate_fragment():
        if rng.random() < 0.75:
            return rng.choice(EDGE_CASE_FRAGMENTS)
        code_point = rng.randrange(rng.choice([0x250, 0x3100, 0xD800, 0x1FB00]))
        return "x" if 0xD800 <= code_point < 0xE000 else chr(code_point)

    return ["".join(generate_fragment() for _ in range(rng.randint(1, 25))) for _ in range(count)]


def write_jsonl(path, records):
    records = ({"text": record} if isinstance(record, str) else record for record in records)
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), "utf-8")
    return path
