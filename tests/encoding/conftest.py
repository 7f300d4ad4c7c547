import json
from functools import partial

import pytest
from support.jobs import load_backend_tokenizer, read_sequences, run_job
from support.texts import write_jsonl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = (
    "{% for m in messages %}<|go|>{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} "
    "{{ c.function.arguments | tojson }}</call>{% endfor %}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|go|>assistant:{% endif %}"
)
MARKERS = ["<|stop|>", "<|go|>", "<think>", "</think>", "<call>", "</call>", "<|user|>", "<|bot|>"]


class Packer:
    """Packs records with a tokenizer that has one token for each byte and each of `MARKERS`."""

    template = TEMPLATE

    def __init__(self, directory):
        self.tokenizer_directory, self.output = directory / "tokenizer", directory / "out"
        self._input_path = directory / "records.jsonl"
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({text: index for index, text in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(MARKERS)
        self.tokenizer_directory.mkdir()
        backend.save(str(self.tokenizer_directory / "tokenizer.json"))
        self.token_to_id = backend.token_to_id

    def run(self, records, template=TEMPLATE, **settings):
        config = {"eos_token": "<|stop|>", "chat_template": template}
        (self.tokenizer_directory / "tokenizer_config.json").write_text(json.dumps(config))
        is_list = isinstance(records, list)
        source = write_jsonl(self._input_path, records) if is_list else records
        settings = {"task": "chat", "seq_len": 1 << 14, "overwrite": True, **settings}
        self.result = run_job(
            "pack", source, self.output, tokenizer=self.tokenizer_directory, **settings
        )

    def pack(self, records, template=TEMPLATE, **settings):
        """Return the text of each sequence, with its trained spans in square brackets."""
        self.run(records, template, **settings)
        decode = partial(load_backend_tokenizer(self.output).decode, skip_special_tokens=False)
        self.sequences = read_sequences(self.output)
        return [
            "".join(
                f"[{decode([token_id])}]" if label >= 0 else decode([token_id])
                for token_id, label in zip(item["input_ids"], item.get("labels", item["input_ids"]))
            ).replace("][", "")
            for item in self.sequences
        ]


@pytest.fixture
def packer(tmp_path):
    return Packer(tmp_path)
