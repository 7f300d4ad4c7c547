import numpy as np
import pytest
from support.jobs import read_sequences

from distpack import DistpackError


def test_masks_and_labels_select_the_trained_tokens(packer):
    records = [
        {"text": "a", "input_ids": [10, 11, 12], "labels": [-100, 11, 12]},
        {"input_ids": [10, 11, 12], "completion_mask": [0, 0, 1]},
        {"input_ids": [10, 11, 12], "assistant_masks": [0, 1, 1], "loss_mask": [1.0, 1.0, 0.0]},
    ]
    packer.run(records, task="text")
    labels = [sequence["labels"] for sequence in read_sequences(packer.output)]
    assert labels == [[-100, 11, 12], [-100, -100, 12], [-100, 11, -100]]


@pytest.mark.parametrize(("mask", "cause"), [([1, 0.5], "list of 0 and 1"), ([1], "has length 1")])
def test_invalid_mask_is_an_error(packer, mask, cause):
    with pytest.raises(DistpackError, match=f"line 1: .*loss_mask.*{cause}"):
        packer.run([{"input_ids": [10, 11], "loss_mask": mask}], task="tokens")


def test_megatron_documents_end_with_one_eos(packer):
    eos_id = packer.token_to_id("<|stop|>")
    packer.run([{"input_ids": [1, 2]}, {"input_ids": [3, eos_id]}], task="text", format="megatron")
    (path,) = packer.output.glob("data/*.bin")
    assert np.fromfile(path, np.uint16).tolist() == [1, 2, eos_id, 3, eos_id]


def test_allowed_marker_keeps_its_id_in_text(packer):
    packer.pack([{"text": "<think><|go|>"}], task="text", allow_markers="<|go|>")
    ids = packer.sequences[0]["input_ids"]
    assert ids[len("<think>") :] == [packer.token_to_id("<|go|>"), packer.token_to_id("<|stop|>")]
    with pytest.raises(DistpackError, match="not an added token"):
        packer.run([{"text": "a"}], task="text", allow_markers="<|og|>")
