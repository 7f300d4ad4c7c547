"""Every template that TRL installs gives the ids of transformers, or stops with the true cause."""

import re
from datetime import date
from itertools import compress, groupby

import numpy as np
import pytest
from support.chats import TEMPLATE_DIRECTORY, build_chat, read_template
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from distpack.config import PackingConfig
from distpack.corpus.blocks import MISSING
from distpack.corpus.reader import RecordBatch
from distpack.driver.encoding_settings import resolve_encoding
from distpack.encoding.record_encoders import build_record_encoder
from distpack.errors import InvalidRecordError
from distpack.tokenizer.files import TokenizerFiles

MARKER_PATTERN = re.compile(
    r"<[|｜][\w▁:/]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</s>"
    r"|</?(?:think|tool_call|tool_response|assistant|user|arg_key|arg_value)>"
)
ROLE_MARKERS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]  # written in pieces
END_OF_TURN_TOKENS = {
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|END_OF_TURN_TOKEN|>", "</assistant>"),
    *("<｜end▁of▁sentence｜>", "<end_of_utterance>", "<|endoftext|>", "<|eot|>", "<|eom|>"),
    "<|content_model_end_sampling|>",
}
GLM_STOP_TOKENS = ["<|user|>", "<|observation|>"]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Port"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "TOOLTEXT", "parameters": PARAMETERS},
    }
]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "tide", "arguments": {"port": "ARGUMENT"}},
}
RECORDS = {
    "plain": {"messages": build_chat("QUESTION1", "ANSWER1", "QUESTION2", "ANSWER2")},
    "tool": {
        "messages": [
            {"role": "user", "content": "QUESTION1"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "tide", "tool_call_id": "abcdefghi", "content": "RESULT"},
            {"role": "assistant", "content": "ANSWER1"},
        ],
        "tools": TOOLS,
    },
    "reasoning": {
        "messages": [
            {"role": "user", "content": "QUESTION1"},
            {"role": "assistant", "content": "ANSWER1", "reasoning": "REASONING"},
        ]
    },
}
CONTENT_PATTERN = re.compile(r"QUESTION\d|ANSWER\d|ARGUMENT|RESULT|REASONING|TOOLTEXT")
TRAINED_PATTERN = re.compile(r"ANSWER\d|ARGUMENT|REASONING")


def build_tokenizers(name):
    """Return a byte tokenizer that has the template's markers, for transformers and distpack."""
    source = read_template(name)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({text: index for index, text in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    markers = {"<s>", "</s>", *ROLE_MARKERS, *MARKER_PATTERN.findall(source)}
    backend.add_special_tokens(sorted(markers))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source}
    hf_tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **config)
    config["stop_tokens"] = GLM_STOP_TOKENS if name.startswith("glm") else []
    return hf_tokenizer, TokenizerFiles.from_backend(backend, config)


def encode_record(encoder, record):
    """Return the ids and labels of each sample."""
    parser = encoder.build_parser("text")
    item = parser.parse(*(record.get(field, MISSING) for field in parser.fields))
    (table, columns), _ = encoder.encode(RecordBatch([item], np.zeros(1), np.zeros(1)))
    offsets = np.cumsum(table["length"])[:-1]
    ids, labels = (np.split(columns[name], offsets) for name in ("input_ids", "labels"))
    return [(sample.tolist(), sample_labels.tolist()) for sample, sample_labels in zip(ids, labels)]


def render_references(hf_tokenizer, record):
    """Return the text of each prefix that ends with an answer, or None if transformers raises."""
    messages = record["messages"]
    prefixes = [messages[:end] for end in range(2, len(messages) + 1, 2)]
    try:
        return hf_tokenizer.apply_chat_template(prefixes, record.get("tools"), tokenize=False)
    except Exception:
        return None


@pytest.mark.parametrize("name", sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja")))
def test_template_matches_transformers_or_reports_cause(name):
    hf_tokenizer, tokenizer = build_tokenizers(name)
    packing = PackingConfig(task="chat", template_date=date.today())
    encoder = build_record_encoder(*resolve_encoding(tokenizer, packing))
    stop_tokens = tuple(GLM_STOP_TOKENS if name.startswith("glm") else END_OF_TURN_TOKENS)
    for record_name, record in RECORDS.items():
        contents = set(CONTENT_PATTERN.findall(str(record)))
        references = render_references(hf_tokenizer, record)
        try:
            samples = encode_record(encoder, record)
        except InvalidRecordError as error:
            if references is None:
                assert re.search("rejects this record|drops", str(error)), record_name
            elif contents - set(CONTENT_PATTERN.findall("".join(references))):
                assert "the chat template drops" in str(error), record_name
            else:
                assert "no stop token" in str(error), record_name
                assert not references[0].rstrip().endswith(stop_tokens), record_name
                assert not name.startswith("glm"), record_name
            continue
        texts, spans = [hf_tokenizer.decode(ids) for ids, _ in samples], []
        # transformers passes a call in one form only, which some templates reject or misprint.
        is_misprinted = references is None or "{'port'" in references[-1]
        assert record_name == "tool" or not is_misprinted
        expected = hf_tokenizer(texts if is_misprinted else references, add_special_tokens=False)
        for ids, labels in samples:
            # GLM's stop token is the marker of the next role, which its template does not write.
            unextended_ids = ids[:-1] if name.startswith("glm") else ids
            assert ids in expected.input_ids or unextended_ids in expected.input_ids, record_name
            runs = groupby(labels, lambda label: label >= 0)
            spans += [hf_tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]
        assert set(CONTENT_PATTERN.findall("".join(texts))) == contents, record_name
        trained_contents = CONTENT_PATTERN.findall("".join(spans))
        expected_contents = TRAINED_PATTERN.findall(str(record))
        if "endgeneration" in hf_tokenizer.chat_template and record_name == "reasoning":
            # The tags decide whether the reasoning is trained.
            tagged = hf_tokenizer.apply_chat_template(
                record["messages"], return_assistant_tokens_mask=True
            )
            tagged_ids = list(compress(tagged["input_ids"], tagged["assistant_masks"]))
            expected_contents = CONTENT_PATTERN.findall(hf_tokenizer.decode(tagged_ids))
        assert sorted(trained_contents) == sorted(expected_contents), spans
        assert all(span.rstrip().endswith(stop_tokens) for span in spans), (record_name, spans)
