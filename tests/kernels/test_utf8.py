import random
from itertools import product

from distpack.kernels.text_array import view_bytes
from distpack.kernels.utf8 import is_valid_utf8

BOUNDARY_BYTES = bytes.fromhex(
    "00 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ec ed ee ef f0 f1 f3 f4 f5 f8 ff"
)


def test_validation_equals_python_decoder_at_every_block_boundary():
    rng = random.Random(0)
    suffixes = [b"", b"\x80", b"\xbf\x80", b"\x80\x80\x80", b"a\x80", b"\x80a"]
    for first, second, suffix, offset in product(
        BOUNDARY_BYTES, BOUNDARY_BYTES, suffixes, [0, *range(59, 66), 127]
    ):
        data = b"a" * offset + bytes([first, second]) + suffix + b"a" * rng.choice([0, 1, 200])
        expected = data.decode(errors="ignore").encode() == data
        assert is_valid_utf8(view_bytes(data)) == expected, data


def test_every_code_point_and_empty_input_are_valid():
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000)]))
    assert is_valid_utf8(view_bytes(text.encode()))
    assert is_valid_utf8(view_bytes(b""))
