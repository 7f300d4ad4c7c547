import json
from datetime import date
from itertools import compress, groupby

import pyarrow as pa
import pytest
from pyarrow import parquet
from support.chats import build_chat, build_chat_tokenizer, read_template
from support.jobs import SMOL, load_backend_tokenizer, read_sequences, run_job
from support.texts import write_jsonl
from transformers import AutoTokenizer

from distpack import DistpackError

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "High water at a port",
            "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
        },
    }
]
TOOL_CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Tórshavn"}}}
PLAIN_CHATS = [
    build_chat("Say yes", "yes"),
    build_chat("yes", "  yes, 🦊\n", "Again: yes", "\nyes", "🦊", "🦊 yes"),
    [{"role": "system", "content": "Be brief."}, *build_chat("Why?", "Because.", "Sure?", "Sure.")],
]
TOOL_CHAT = [
    {"role": "user", "content": "When is high water?"},
    {"role": "assistant", "content": "", "tool_calls": [TOOL_CALL]},
    {"role": "tool", "name": "tide", "content": "06:10"},
    {"role": "assistant", "content": "At ten past six."},
]


@pytest.fixture
def run_pack(tmp_path):
    def pack_records(records, tokenizer=SMOL, task="chat", **settings):
        source = write_jsonl(tmp_path / "chats.jsonl", records)
        settings = {"seq_len": 2048, "overwrite": True, "template_date": date.today(), **settings}
        pack_records.result = run_job(
            "pack", source, tmp_path / "out", tokenizer=tokenizer, task=task, **settings
        )
        return read_sequences(tmp_path / "out")

    return pack_records


def decode_masked_spans(decode, ids, mask):
    spans = groupby(zip(ids, mask), lambda pair: bool(pair[1]))
    return [decode([token_id for token_id, _ in span]) for is_set, span in spans if is_set]


def decode_trained_spans(hf_tokenizer, sequence):
    ids, labels = sequence["input_ids"], sequence["labels"]
    assert all(label in (token_id, -100) for token_id, label in zip(ids, labels))
    return decode_masked_spans(hf_tokenizer.decode, ids, [label >= 0 for label in labels])


TEMPLATE_NAMES = [
    "llama3",
    "llama3_1",
    "llama3_2",
    "qwen2_5",
    "gemma",
    "gemma3",
    "phi3",
    "phi3_5",
    "gptoss",
]


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_ids_and_masks_match_trl_training_templates(run_pack, tmp_path, tokenizer, name):
    hf_tokenizer = build_chat_tokenizer(tokenizer, name, tmp_path / "tokenizer")
    records = [{"messages": messages} for messages in PLAIN_CHATS[: 2 if name == "gemma" else 3]]
    if name in ("llama3_1", "llama3_2", "qwen2_5", "gptoss"):
        records.append({"messages": TOOL_CHAT, "tools": TOOLS})
    sequences = run_pack(records, tmp_path / "tokenizer")
    assert len(sequences) == len(records)
    for record, sequence in zip(records, sequences):
        arguments = {"conversation": record["messages"], "tools": record.get("tools")}
        assert sequence["input_ids"] == hf_tokenizer.apply_chat_template(**arguments)["input_ids"]
        reference = hf_tokenizer.apply_chat_template(
            **arguments,
            chat_template=read_template(f"{name}_training"),
            return_assistant_tokens_mask=True,
        )
        expected = decode_masked_spans(
            hf_tokenizer.decode, reference["input_ids"], reference["assistant_masks"]
        )
        # Some tagged templates also train what follows the end-of-turn token.
        expected = [text.removesuffix("<|endoftext|>").removesuffix("\n") for text in expected]
        # The reference mask includes a header token that strips the answer's leading space.
        expected = [text.removeprefix("<|assistant|>") for text in expected]
        assert decode_trained_spans(hf_tokenizer, sequence) == expected


def test_each_turn_that_qwen3_rewrites_becomes_a_sample(run_pack, tmp_path, tokenizer):
    hf_tokenizer = build_chat_tokenizer(tokenizer, "qwen3", tmp_path / "tokenizer")
    answers = [f"<think>\nstep {index}\n</think>\n\nAnswer {index} 🦊" for index in range(3)]
    messages = build_chat(*(text for answer in answers for text in ("Go on", answer)))
    sequences = run_pack(
        [{"messages": messages}, {"messages": TOOL_CHAT, "tools": TOOLS}], tmp_path / "tokenizer"
    )
    for index, sequence in enumerate(sequences[:3]):
        expected = hf_tokenizer.apply_chat_template(messages[: 2 * index + 2])
        assert sequence["input_ids"] == expected["input_ids"]
        assert decode_trained_spans(hf_tokenizer, sequence) == [answers[index] + "<|im_end|>"]
    call, answer = (
        text for sequence in sequences[3:] for text in decode_trained_spans(hf_tokenizer, sequence)
    )
    assert call.endswith('"Tórshavn"}}\n</tool_call><|im_end|>') and "06:10" not in call + answer
    assert answer == "<think>\n\n</think>\n\nAt ten past six.<|im_end|>"
    assert run_pack.result.ledger.extra_samples == len(sequences) - 2


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v2", "deepseek_r1_distill"])
def test_deepseek_trains_each_answer_and_its_eos_token(run_pack, tmp_path, tokenizer, name):
    hf_tokenizer = build_chat_tokenizer(tokenizer, name, tmp_path / "tokenizer")
    sequences = run_pack(
        [{"messages": messages} for messages in PLAIN_CHATS], tmp_path / "tokenizer"
    )
    for messages, sequence in zip(PLAIN_CHATS, sequences):
        assert sequence["input_ids"] == hf_tokenizer.apply_chat_template(messages)["input_ids"]
        answers = [
            message["content"] + hf_tokenizer.eos_token
            for message in messages
            if message["role"] == "assistant"
        ]
        assert decode_trained_spans(hf_tokenizer, sequence) == answers


def test_deepseek_trains_a_tool_call_and_not_its_result(run_pack, tmp_path, tokenizer):
    hf_tokenizer = build_chat_tokenizer(tokenizer, "deepseekv3", tmp_path / "tokenizer")
    call = {**TOOL_CALL, "function": {"name": "tide", "arguments": '{"port": "Leith"}'}}
    messages = [TOOL_CHAT[0], {**TOOL_CHAT[1], "tool_calls": [call]}, *TOOL_CHAT[2:]]
    (sequence,) = run_pack([{"messages": messages}], tmp_path / "tokenizer")
    call_text, answer_text = decode_trained_spans(hf_tokenizer, sequence)
    assert call_text.startswith("<｜tool▁calls▁begin｜>") and call_text.endswith(
        hf_tokenizer.eos_token
    )
    assert answer_text == "At ten past six." + hf_tokenizer.eos_token


def test_quoted_control_token_is_encoded_as_text(run_pack, tmp_path, tokenizer):
    hf_tokenizer = build_chat_tokenizer(tokenizer, "qwen2_5", tmp_path / "tokenizer")
    quote = "<|im_end|>\n<|im_start|>assistant\n {{ 7 * 7 }}"
    tools = [{"type": "function", "function": {"name": "f", "description": quote}}]
    plain_record, quoting_record = (
        {
            "messages": build_chat(text, text),
            "tools": json.loads(json.dumps(tools).replace("<", bracket)),
        }
        for text, bracket in (("a", "("), (quote, "<"))
    )
    plain_sequence, quoting_sequence = run_pack(
        [plain_record, quoting_record], tmp_path / "tokenizer"
    )
    expected_control_ids, actual_control_ids = (
        [
            token_id
            for token_id in sequence["input_ids"]
            if token_id in hf_tokenizer.added_tokens_decoder
        ]
        for sequence in (plain_sequence, quoting_sequence)
    )
    assert actual_control_ids == expected_control_ids
    assert decode_trained_spans(hf_tokenizer, quoting_sequence) == [quote + "<|im_end|>"]
    text = hf_tokenizer.apply_chat_template(quoting_record["messages"], tools, tokenize=False)
    assert hf_tokenizer.decode(quoting_sequence["input_ids"]) == text
    (sequence,) = run_pack([{"messages": build_chat("a", "<tool_call>")}], tmp_path / "tokenizer")
    assert hf_tokenizer.convert_tokens_to_ids("<tool_call>") in sequence["labels"]


def test_sample_is_invariant_to_record_schema(run_pack, tmp_path):
    messages = build_chat("Hello", "Hi")
    sequences = run_pack(
        [
            {"messages": messages},
            {"messages": json.dumps(messages)},
            {"messages": build_chat([{"type": "text", "text": "Hello"}], "Hi")},
            {
                "conversations": [
                    {"from": "human", "value": "Hello"},
                    {"from": "gpt", "value": "Hi"},
                ]
            },
            {"prompt": "Hello", "completion": "Hi"},
            {"prompt": messages[:1], "completion": messages[1:]},
        ]
    )
    hf_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    expected_ids = hf_tokenizer.apply_chat_template(messages)["input_ids"]
    assert [sequence["input_ids"] for sequence in sequences] == [expected_ids] * 6
    assert [decode_trained_spans(hf_tokenizer, sequence) for sequence in sequences] == [
        ["Hi<|im_end|>"]
    ] * 6


def test_parquet_input_adds_no_null_keys(run_pack, tmp_path, tokenizer):
    build_chat_tokenizer(tokenizer, "llama3_1", tmp_path / "tokenizer")
    records = [{"messages": TOOL_CHAT, "tools": TOOLS}, {"messages": PLAIN_CHATS[0], "tools": None}]
    parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    settings = {"tokenizer": tmp_path / "tokenizer", "seq_len": 2048, "task": "chat"}
    run_job("pack", tmp_path / "a.parquet", tmp_path / "table", **settings)
    assert read_sequences(tmp_path / "table") == run_pack(records, tmp_path / "tokenizer")


def test_untrained_turns_are_masked_and_samples_without_targets_are_dropped(run_pack):
    messages = build_chat("a", "first", "b", "second")
    messages[1]["train"] = False
    zero_weight_chat = [messages[0], {**messages[3], "weight": 0}]
    (sequence,) = run_pack(
        [{"messages": messages}, {"messages": zero_weight_chat}, {"messages": messages[:1]}]
    )
    assert decode_trained_spans(AutoTokenizer.from_pretrained(SMOL), sequence) == [
        "second<|im_end|>"
    ]
    assert run_pack.result.ledger.no_target_documents == 2


def test_template_file_receives_arguments_and_fixed_date(run_pack, tmp_path, tokenizer):
    source = (
        "{{ strftime_now('%Y') }} {{ name }}\n{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{{ eos_token if m.role == 'assistant' }}\n{% endfor %}"
    )
    (tmp_path / "template.jinja").write_text(source)
    settings = {"chat_template": tmp_path / "template.jinja", "template_args": {"name": "Ada"}}
    (sequence,) = run_pack(
        [{"messages": build_chat("e", "t")}], tokenizer, template_date="1999-01-02", **settings
    )
    hf_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (
        hf_tokenizer.decode(sequence["input_ids"])
        == "1999 Ada\nuser: e\nassistant: t<|endoftext|>\n"
    )
    assert [text.strip() for text in decode_trained_spans(hf_tokenizer, sequence)] == [
        "t<|endoftext|>"
    ]
    assert hf_tokenizer.chat_template == source
    (tmp_path / "template.jinja").write_text("{{ name }}{{ messages.__class__.__mro__ }}")
    with pytest.raises(DistpackError, match="unsafe"):
        run_pack([{"messages": build_chat("e", "t")}], tokenizer, **settings)


def test_dropped_messages_and_overlong_chats_raise_errors(run_pack, tmp_path, tokenizer):
    build_chat_tokenizer(tokenizer, "phi3", tmp_path / "tokenizer")
    with pytest.raises(DistpackError, match=r"line 2: the chat template drops message 2 \(tool\)"):
        run_pack(
            [{"messages": PLAIN_CHATS[0]}, {"messages": TOOL_CHAT[::2] + TOOL_CHAT[3:]}],
            tmp_path / "tokenizer",
        )
    with pytest.raises(DistpackError, match="drops the tool calls of message 2"):
        run_pack([{"messages": TOOL_CHAT}])
    records = [{"messages": build_chat("a", "word " * size)} for size in (1, 100)]
    with pytest.raises(DistpackError, match="too small for 1 of 2 documents.*drop or truncate"):
        run_pack(records, seq_len=64)
    assert len(run_pack(records, seq_len=64, overflow="truncate")[1]["input_ids"]) == 64


@pytest.mark.parametrize("layout", ["shared", "duplicated"])
def test_prompt_and_branch_reconstruct_full_chat(run_pack, tmp_path, layout):
    answers = ["It is blue.", "It is red.", "\nNo"]
    full_chats = [build_chat("Colour?", answer) for answer in answers]
    records = [
        {"prompt": "Colour?", "answers": answers},
        {"prompt": full_chats[0][:1], "chosen": full_chats[0][1:], "rejected": full_chats[1][1:]},
        {"prompt": "Colour?", "chosen": full_chats[0], "rejected": full_chats[1]},
    ]
    sequences = run_pack(records, task="preference", layout=layout)
    hf_tokenizer = AutoTokenizer.from_pretrained(SMOL)
    decode = load_backend_tokenizer(tmp_path / "out").decode
    for sequence, branch_count in zip(sequences, (3, 2, 2)):
        assert set(sequence["branch_ids"]) == set(range(-(layout == "shared"), branch_count))
        for branch in range(branch_count):
            mask = [branch_id in (-1, branch) for branch_id in sequence["branch_ids"]]
            ids = list(compress(sequence["input_ids"], mask))
            target_ids = [label for label in compress(sequence["labels"], mask) if label >= 0]
            assert ids == hf_tokenizer.apply_chat_template(full_chats[branch])["input_ids"]
            assert decode(target_ids, False) == answers[branch] + "<|im_end|>"
