"""The public trainer classes."""

import json
import pickle
from collections import Counter
from typing import get_args, get_type_hints

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reference_trainers import train_reference_bpe
from tokenizers import Tokenizer, models, pre_tokenizers

import distpack
from distpack.trainers.errors import SpecialTokenCollisionError, VocabSizeError

pytestmark = pytest.mark.filterwarnings("ignore:The corpus is too small")
TRAINER_NAMES = ["BpeTrainer", "WordPieceTrainer", "WordLevelTrainer", "UnigramTrainer"]
word_lists = st.lists(st.text("abcé", min_size=1, max_size=12), min_size=1, max_size=40)


def train_with_distpack(trainer_name, words, **options):
    trainer = getattr(distpack, trainer_name)(show_progress=False, **options)
    trainer.feed(words, str.split)
    return json.loads(Tokenizer(trainer.train()[0]).to_str())["model"]


def train_with_tokenizers(trainer_name, words, **options):
    tokenizer = Tokenizer(models.BPE() if trainer_name == "BpeTrainer" else models.WordLevel())
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = getattr(tokenizers.trainers, trainer_name)(show_progress=False, **options)
    tokenizer.train_from_iterator(words, trainer)
    return json.loads(tokenizer.to_str())["model"]


@settings(max_examples=250)
@given(word_lists, st.integers(6, 70), st.integers(0, 3), st.none() | st.integers(2, 7))
def test_bpe_equals_tokenizers(words, vocab_size, min_frequency, max_token_length):
    options = {"vocab_size": vocab_size, "min_frequency": min_frequency, "special_tokens": ["<s>"]}
    options |= {"initial_alphabet": ["z"]}
    if max_token_length:
        options["max_token_length"] = max_token_length
    actual = train_with_distpack("BpeTrainer", words, **options)
    expected = train_with_tokenizers("BpeTrainer", words, **options)
    assert (actual["vocab"], actual["merges"]) == (expected["vocab"], expected["merges"])


@settings(max_examples=250)
@given(
    word_lists,
    st.integers(21, 80),
    st.sampled_from(["", "##", "a"]),
    st.sampled_from(["", "</w>"]),
    st.none() | st.integers(1, 4),
)
def test_bpe_with_affixes_equals_reference(words, vocab_size, prefix, suffix, limit_alphabet):
    affixes = {"continuing_subword_prefix": prefix or None, "end_of_word_suffix": suffix or None}
    actual = train_with_distpack(
        "BpeTrainer", words, vocab_size=vocab_size, limit_alphabet=limit_alphabet, **affixes
    )
    expected = train_reference_bpe(
        Counter(words), vocab_size, prefix=prefix, suffix=suffix, limit_alphabet=limit_alphabet
    )
    assert (actual["vocab"], actual["merges"]) == expected


@given(word_lists, st.integers(10, 60))
def test_wordpiece_equals_reference(words, vocab_size):
    actual = train_with_distpack(
        "WordPieceTrainer", words, vocab_size=vocab_size, special_tokens=["[UNK]"]
    )
    assert actual["vocab"] == train_reference_bpe(Counter(words), vocab_size, ["[UNK]"], "##")[0]


@given(word_lists, st.integers(1, 30), st.integers(0, 3))
def test_wordlevel_equals_tokenizers(words, vocab_size, min_frequency):
    options = {
        "vocab_size": vocab_size,
        "min_frequency": min_frequency,
        "special_tokens": ["[UNK]"],
    }
    actual = train_with_distpack("WordLevelTrainer", words, **options)
    assert actual["vocab"] == train_with_tokenizers("WordLevelTrainer", words, **options)["vocab"]


@pytest.mark.parametrize("trainer_name", TRAINER_NAMES)
def test_defaults_and_json_equal_tokenizers(trainer_name):
    default_json = getattr(tokenizers.trainers, trainer_name)().__getstate__()
    assert json.loads(getattr(distpack, trainer_name)().to_json()) == json.loads(default_json)
    custom_json = getattr(tokenizers.trainers, trainer_name)(
        vocab_size=77, special_tokens=["<a>"], show_progress=False
    ).__getstate__()
    wrapper = distpack.TrainerWrapper.from_json(custom_json)
    assert type(wrapper.trainer).__name__ == trainer_name and not wrapper.should_show_progress()
    assert json.loads(wrapper.to_json()) == json.loads(custom_json)
    assert pickle.loads(pickle.dumps(wrapper.trainer)).to_json() == wrapper.to_json()


def test_pair_count_above_int32_range_ranks_first():
    state = json.loads(distpack.BpeTrainer(vocab_size=6, show_progress=False).to_json())
    state["BpeTrainer"]["words"] = {"yz": 3_000_000_000, "ab": 2_000_000_000}
    model, _ = distpack.BpeTrainer.from_json(json.dumps(state)).train()
    assert json.loads(Tokenizer(model).to_str())["model"]["merges"] == [["y", "z"], ["a", "b"]]


@pytest.mark.parametrize("trainer_name", ["BpeTrainer", "WordPieceTrainer", "UnigramTrainer"])
def test_vocab_size_below_alphabet_size_raises(trainer_name):
    with pytest.raises(distpack.DistpackError, match="vocab_size=5 is smaller than"):
        train_with_distpack(trainer_name, ["abcdefgh"], vocab_size=5)


@pytest.mark.parametrize("trainer_name", TRAINER_NAMES)
def test_unreachable_vocab_size_warns(trainer_name):
    with pytest.warns(UserWarning, match="too small for 5,000"):
        train_with_distpack(trainer_name, ["abc abd"], vocab_size=5000)


@pytest.mark.parametrize("error", [VocabSizeError(5, 8), SpecialTokenCollisionError("END")])
def test_error_message_survives_pickling(error):
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_invalid_option_error_names_option_and_value():
    with pytest.raises(distpack.DistpackError, match="got vocab_size=-3"):
        distpack.BpeTrainer(vocab_size=-3)
    with pytest.raises(distpack.DistpackError, match="unknown field `size`.*vocab_size"):
        distpack.BpeTrainer(size=3)


@pytest.mark.parametrize("trainer_name", TRAINER_NAMES)
def test_type_annotations_cover_exactly_the_options(trainer_name):
    trainer_class = getattr(distpack, trainer_name)
    state = json.loads(trainer_class().to_json())[trainer_name]
    expected = state.get("bpe_trainer", state).keys() - {"words"}
    (keywords,) = get_args(get_type_hints(trainer_class.__init__)["options"])
    assert get_type_hints(keywords).keys() == expected
    assert {key for key in get_type_hints(trainer_class) if not key.startswith("_")} == expected


def test_options_are_writable_attributes():
    trainer = distpack.BpeTrainer(special_tokens=["<s>"])
    trainer.vocab_size = 77
    assert trainer.vocab_size == json.loads(trainer.to_json())["BpeTrainer"]["vocab_size"] == 77
    assert [token.content for token in trainer.special_tokens] == ["<s>"]


def test_unigram_respects_options(texts):
    options = {"max_piece_length": 4, "unk_token": "<u>", "initial_alphabet": ["Ω"]}
    model = train_with_distpack("UnigramTrainer", texts, vocab_size=900, seed_size=5000, **options)
    pieces = [piece for piece, _ in model["vocab"]]
    assert len(set(pieces)) == 900 and pieces[model["unk_id"]] == "<u>" and "Ω" in pieces
    assert max(len(piece) for piece in pieces if not piece.startswith("<0x")) == 4
