"""Coverage, stop tokens, markers, turn selection and the health summary."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet
from support.chats import build_chat
from support.texts import write_jsonl

from distpack import DistpackError
from distpack.cli import main
from distpack.encoding.chat.templates import ChatTemplate

QUESTION = "<|go|>user:Q<|stop|><|go|>assistant:"
TWO_TURNS = {"messages": build_chat("Q", "A", "Q", "B")}
USER, ANSWER = build_chat("Q", "A")
CALL = {"function": {"name": "f", "arguments": {"x": 1}}}
LAST_TURN_REASONING = ("if m.reasoning_content", "if m.reasoning_content and loop.last")


@pytest.mark.parametrize(
    ("kind", "record", "edit"),
    [
        ("reasoning", {"messages": [USER, ANSWER | {"thinking": "R"}]}, ("m.reasoning_", "m.")),
        (
            "reasoning",
            {"messages": build_chat("Q", "<think>R</think>A")},
            ("m.content", "m.content.split('</think>')[-1]"),
        ),
        (
            "text",
            {"messages": [USER, ANSWER | {"tool_calls": [CALL]}]},
            ("m.content", "m.content if not m.tool_calls"),
        ),
        (
            "calls",
            {"messages": [USER, ANSWER | {"tool_calls": [CALL, CALL]}]},
            ("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
        ),
        ("messages", {"messages": build_chat("Q" * 99, "A")}, ("m.content", "m.content[:50]")),
        ("tools", {"messages": [USER, ANSWER], "functions": [{"name": "f"}]}, ("", "")),
        ("documents", {"messages": [USER, ANSWER], "documents": [{"text": "D"}]}, ("", "")),
    ],
)
def test_dropped_content_stops_the_job_unless_allowed(packer, kind, record, edit):
    template, records = packer.template.replace(*edit), [TWO_TURNS, record]
    with pytest.raises(DistpackError, match=f"line 2: .*--chat-template.*--allow-dropped {kind}"):
        packer.run(records, template)
    packer.run(records, template, allow_dropped=kind)
    assert getattr(packer.result.ledger, f"template_dropped_{kind}") == 1


def test_documents_and_special_tokens_are_template_variables(packer):
    template = "{{ documents[0].text if documents }}{{ eos_token }}" + packer.template
    records = [{"messages": [USER, ANSWER], "documents": [{"title": "T", "text": "D"}]}]
    assert packer.pack(records, template) == [f"D<|stop|>{QUESTION}[A<|stop|>]"]


def test_marker_of_the_next_role_is_trained_if_it_is_a_stop_token(packer):
    template = (
        "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}"
        "{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
    )
    with pytest.raises(DistpackError, match="message 2 .* no stop token"):
        packer.run([TWO_TURNS], template)
    config = {"eos_token_id": [packer.token_to_id("<|user|>")]}
    (packer.tokenizer_directory / "generation_config.json").write_text(json.dumps(config))
    assert packer.pack([TWO_TURNS], template) == ["<|user|>Q<|bot|>[A<|user|>]Q<|bot|>[B<|user|>]"]


def test_template_marker_that_is_not_a_token_is_an_error(packer):
    template = packer.template.replace("<|go|>", "<|im_start|>")
    with pytest.raises(DistpackError, match=r"not tokens of this tokenizer: <\|im_start\|>"):
        packer.run([TWO_TURNS], template)
    packer.run([TWO_TURNS], template, allow_markers="<|im_start|>")


def test_generation_tags_select_the_trained_text(packer):
    template = (
        "{% for m in messages %}<|go|>{% if m.role == 'assistant' %}{% generation %}>"
        "{% endgeneration %}-{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}<|go|>{% endif %}"
    )
    records = [{"messages": [USER, ANSWER | {"weight": 0}, USER, ANSWER]}]
    assert packer.pack(records, template) == [
        "<|go|>Q<|stop|><|go|>>-A<|stop|><|go|>Q<|stop|><|go|>[>]-[A<|stop|>]"
    ]


@pytest.mark.parametrize("expression", ["namespace(_x=1)", "dict.clear(messages[0])"])
def test_sandbox_has_the_restrictions_of_transformers(packer, expression):
    with pytest.raises(DistpackError, match="rejects this record"):
        packer.run([TWO_TURNS], "{{ " + expression + " }}" + packer.template)


def test_tags_keep_their_ids_only_in_assistant_text(packer):
    text = "<think>R</think><call></call><|stop|><|go|><|bot|>"

    def count_marker_ids(**settings):
        packer.pack([{"messages": build_chat(text, text)}], **settings)
        ids = packer.sequences[0]["input_ids"]
        markers = ("<think>", "<call>", "</call>", "<|stop|>", "<|go|>", "<|bot|>")
        return [ids.count(packer.token_to_id(marker)) for marker in markers]

    assert count_marker_ids() == [1, 1, 1, 2, 2, 0]
    assert packer.result.manifest.health.quoted_markers["<|stop|>"] == 2
    assert count_marker_ids(allow_markers="<|bot|>") == [1, 1, 1, 2, 2, 2]


def test_train_turns(packer):
    assert packer.pack([TWO_TURNS], train_turns="last") == [
        f"{QUESTION}A<|stop|>{QUESTION}[B<|stop|>]"
    ]
    masked_record = {"messages": [USER, ANSWER | {"weight": 0}, USER, ANSWER]}
    assert packer.pack([TWO_TURNS, masked_record], train_turns="all") == [
        f"[{QUESTION}A<|stop|>{QUESTION}B<|stop|>]",
        f"[{QUESTION}]A<|stop|>[{QUESTION}A<|stop|>]",
    ]


def test_truncation_cuts_at_the_end_of_a_turn_if_one_fits(packer):
    records = [TWO_TURNS, {"messages": build_chat("Q", "A" * 99)}]
    assert packer.pack(records, overflow="truncate", seq_len=41) == [
        f"{QUESTION}[A<|stop|>]",
        f"{QUESTION}[{'A' * 22}]",
    ]
    assert packer.result.ledger.truncated_documents == 2


@pytest.mark.parametrize("answer_fields", [{}, {"tool_calls": [CALL]}], ids=["plain", "calls"])
def test_rendering_work_is_linear_in_the_turn_count(packer, monkeypatch, answer_fields):
    render_messages, message_counts = ChatTemplate.render_messages, []

    def count_messages(template, messages, *args, **kwargs):
        message_counts[-1] += len(messages)
        return render_messages(template, messages, *args, **kwargs)

    monkeypatch.setattr(ChatTemplate, "render_messages", count_messages)
    call_text = '<call>f {"x": 1}</call>' if answer_fields else ""
    for turn_count in (30, 300):
        message_counts.append(0)
        answers = [str(index) for index in range(turn_count)]
        turns = [[USER, ANSWER | {"content": answer} | answer_fields] for answer in answers]
        expected = "".join(f"{QUESTION}[{answer}{call_text}<|stop|>]" for answer in answers)
        messages = [message for turn in turns for message in turn]
        assert packer.pack([{"messages": messages}]) == [expected]
    assert message_counts[1] < 11 * message_counts[0]


def test_health_summary_is_in_inspect_and_the_report(packer, capsys):
    messages = [USER | {"mood": "calm"}, ANSWER | {"reasoning": "R"}] * 2
    records = [{"system": "<|go|>" + "S" * 999, "messages": messages}]
    template = packer.template.replace(*LAST_TURN_REASONING)
    texts = packer.pack(records, template)
    assert [text.count("[<think>R</think>A<|stop|>]") for text in texts] == [1, 1]
    lengths = [sequence["lengths"] for sequence in packer.sequences]
    main(["inspect", str(packer.output)])
    output = capsys.readouterr().out
    assert "assistant:⟦<think>R</think>A<|stop|>⟧" in output
    for page in (output, (packer.output / "report.html").read_text()):
        assert f"(10 of {sum(lengths):,} encoded)" in page
        assert f"turned {lengths[1]:,} tokens into {sum(lengths):,}" in page
        assert "Markers quoted as text" in page and "messages.mood (1)" in page
    assert len(packer.pack(records, template, train_turns="last")) == 1
    assert packer.result.ledger.template_dropped_reasoning == 1


def test_inspect_labels_each_answer(packer, capsys):
    packer.run([{"prompt": "Q", "chosen": "A", "rejected": "B"}], task="preference")
    main(["inspect", str(packer.output)])
    assert [line.strip() for line in capsys.readouterr().out.splitlines()[-3:]] == [
        f"prompt: {QUESTION}",
        "answer 1 (chosen): ⟦A<|stop|>⟧",
        "answer 2 (rejected): ⟦B<|stop|>⟧",
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_dry_run_reports_health_and_unread_record_fields(packer, tmp_path, capsys, suffix):
    records, path = [TWO_TURNS | {"topic": "tides"}], tmp_path / f"chats.{suffix}"
    if suffix == "parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    else:
        write_jsonl(path, records)
    packer.run(path, dry_run=True, quiet=False)
    output = "".join(capsys.readouterr())
    assert "Trained tokens: 9.5% (4 of 42" in output and "nothing read: topic (1)" in output
