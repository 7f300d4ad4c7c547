"""Checks that the ids of an earlier output are packed again with a tokenizer that defines them."""

from tokenizers import Tokenizer

from distpack import storage
from distpack.corpus.files import Corpus
from distpack.errors import DistpackError
from distpack.tokenizer.files import load_tokenizer


def _list_output_locations(corpus: Corpus) -> list[str]:
    """Return the outputs whose `data` directory has an input file."""
    directories = {
        storage.get_parent(file.location)
        for file in corpus.files
        if file.format in ("arrow", "parquet")
    }
    locations = [
        storage.get_parent(directory)
        for directory in sorted(directories)
        if storage.get_path(directory).endswith("/data")
    ]
    return [
        location
        for location in locations
        if all(
            storage.get_file_type(storage.join_location(location, name))
            for name in ("manifest.json", "tokenizer.json")
        )
    ]


def check_output_vocabularies(corpus: Corpus, tokenizer: Tokenizer) -> None:
    """Raise if `tokenizer` changes an id of an output in `corpus`. It may have further tokens."""
    for location in _list_output_locations(corpus):
        vocab = load_tokenizer(location).backend_tokenizer.get_vocab()
        for token in sorted(vocab, key=vocab.__getitem__):
            if tokenizer.token_to_id(token) != vocab[token]:
                display_location = storage.redact_uri(location)
                raise DistpackError(
                    f"{display_location} was encoded with another tokenizer: its id "
                    f"{vocab[token]} is {token!r}, and that of --tokenizer is "
                    f"{tokenizer.id_to_token(vocab[token])!r}. Packing it again keeps the ids. "
                    f"Pass --tokenizer {display_location}, or pack the original text."
                )
