import pytest
from hypothesis import given
from support.texts import edge_case_text
from tokenizers import Regex, pre_tokenizers

from distpack.tokenizer.pre_tokenization.patterns import SPLIT_PATTERNS
from distpack.tokenizer.pre_tokenization.splitter import Splitter
from distpack.tokenizer.pre_tokenization.text_batch import TextBatch


def split_with_distpack(pattern, text):
    batch = TextBatch.from_documents([text.encode()])
    data = batch.data.tobytes()
    words = [
        data[start:end]
        for _, starts, ends in Splitter(pattern).iter_spans(batch)
        for start, end in zip(starts.tolist(), ends.tolist())
    ]
    return [word.decode() for word in words[:-1]]


def split_with_tokenizers(pattern, text):
    pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.parametrize("name", SPLIT_PATTERNS)
def test_every_code_point_splits_as_in_tokenizers(name):
    # Each character class splits differently next to "a", "1" and "!".
    characters = [
        chr(code_point) for code_point in range(0x110000) if not 0xD800 <= code_point < 0xE000
    ]
    unassigned_planes = [
        character
        for character in characters
        if 0x40000 <= ord(character) < 0xE0000 or ord(character) >= 0xF0000
    ]
    assigned_planes = sorted(set(characters) - set(unassigned_planes))
    text = (
        "".join(f"a{character}1{character}!" for character in assigned_planes)
        + "!"
        + "".join(unassigned_planes)
    )
    pattern = SPLIT_PATTERNS[name]
    assert split_with_distpack(pattern, text) == split_with_tokenizers(pattern, text)


@pytest.mark.parametrize("name", SPLIT_PATTERNS)
@given(text=edge_case_text)
def test_edge_case_text_splits_as_in_tokenizers(name, text):
    pattern = SPLIT_PATTERNS[name]
    assert split_with_distpack(pattern, text) == split_with_tokenizers(pattern, text)


def test_default_pattern_does_not_split_hindi_words():
    assert split_with_distpack(SPLIT_PATTERNS["default"], "हिन्दी भाषा") == ["हिन्दी", " भाषा"]
    assert len(split_with_distpack(SPLIT_PATTERNS["cl100k"], "हिन्दी भाषा")) > 2
