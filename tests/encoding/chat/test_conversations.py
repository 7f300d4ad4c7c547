"""Each trainer's record schema gives the expected text and trained spans."""

import pytest
from support.chats import build_chat

from distpack import DistpackError

QUESTION = "<|go|>user:Q<|stop|><|go|>assistant:"
EXCHANGE = f"{QUESTION}[A<|stop|>]"
CALL_TURN = f'{QUESTION}[<call>tide {{"port": "Brest"}}</call><|stop|>]'
FUNCTION = {"name": "tide", "arguments": '{"port":"Brest"}'}
FUNCTION_JSON = '{"name": "tide", "arguments": {"port": "Brest"}}'
USER, ANSWER = build_chat("Q", "A")
HUMAN = {"from": "human", "value": "Q"}


def build_record(**answer_fields):
    return {"messages": [USER, {"role": "assistant", **answer_fields}]}


def test_chat_schemas(packer):
    think_turn = f"{QUESTION}[<think>R</think>A<|stop|>]"
    reasoning_parts = [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]
    cases = [
        ({"instruction": "Q", "input": "", "output": "A"}, EXCHANGE),
        ({"input": "Q", "output": "A"}, EXCHANGE),
        ({"question": "Q", "answer": 4}, f"{QUESTION}[4<|stop|>]"),
        ({"messages": [USER], "completion": ANSWER, "label": True}, EXCHANGE),
        ({"completion": [USER, ANSWER]}, EXCHANGE),
        ({"prompt": "Q", "completion": [USER, ANSWER]}, EXCHANGE),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, EXCHANGE),
        (build_record(content="A", reasoning_content=[{"type": "text", "text": "R"}]), think_turn),
        ({"question": "Q", "answer": "A", "label": True}, EXCHANGE),
        (
            {
                "instruction": "I",
                "input": "J",
                "output": "B",
                "history": [["Q", "A"]],
                "system": "S",
            },
            f"<|go|>system:S<|stop|>{EXCHANGE}<|go|>user:I\nJ<|stop|><|go|>assistant:[B<|stop|>]",
        ),
        (build_record(content=[{"type": "text", "content": "A"}], masked=False), EXCHANGE),
        (build_record(content=reasoning_parts, loss_weight=1.0), think_turn),
        (build_record(content="A", thinking="R"), think_turn),
        (build_record(content="A", reasoning="R", tool_calls=None), think_turn),
        (build_record(content=None, function_call=FUNCTION), CALL_TURN),
        (build_record(content=None, tool_calls=[{"function": FUNCTION}]), CALL_TURN),
        (build_record(content=[{"type": "tool_call", "value": FUNCTION_JSON}]), CALL_TURN),
        (
            {"conversations": [HUMAN, {"from": "function_call", "value": f"[{FUNCTION_JSON}]"}]},
            CALL_TURN,
        ),
        (
            {"segments": [{"label": False, "text": "Q"}, {"label": True, "text": "A<|stop|>"}]},
            "Q[A<|stop|>]",
        ),
    ]
    assert packer.pack([record for record, _ in cases]) == [expected for _, expected in cases]


def test_preference_schemas(packer):
    rejected = {"role": "assistant", "content": "B"}
    records = [
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"instruction": "Q", "output": ["A", "B"]},
        {"conversations": [HUMAN], "chosen": {"from": "gpt", "value": "A"}, "rejected": rejected},
        {"chosen_messages": [USER, ANSWER], "rejected_messages": [USER, rejected]},
        {"prompt": "Q", "answers": [{"answer": "B", "rank": 2}, {"answer": "A", "rank": 1}]},
        {"prompt": "Q", "chosen": "same", "rejected": "same"},
        {
            "input": {"messages": [USER]},
            "preferred_output": [ANSWER],
            "non_preferred_output": [rejected],
        },
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
    ]
    assert packer.pack(records, task="preference") == [
        *[f"{QUESTION}[A<|stop|>B<|stop|>]"] * 6,
        "The sky is[ blue.<|stop|> black.<|stop|>]",
    ]
    assert packer.result.ledger.identical_answer_records == 1


def test_base_model_needs_no_template_for_a_completion(packer):
    records = [{"prompt": "The sky is", "completion": " blue."}]
    assert packer.pack(records, template=None) == ["The sky is[ blue.<|stop|>]"]
    with pytest.raises(DistpackError, match="no chat template.*--chat-template"):
        packer.pack([{"messages": [USER, ANSWER]}], template=None)


def test_field_map_names_record_fields_and_message_keys(packer):
    records = [{"data": {"q": "Q"}, "a": "A", "label": 0}]
    assert packer.pack(records, field_map=["prompt=data.q", "completion=a", "label="]) == [EXCHANGE]
    turns = [{"who": "human", "said": "Q"}, {"who": "bot", "said": "A"}]
    field_map = {"messages": "turns", "role": "who", "content": "said"}
    assert packer.pack([{"turns": turns}], field_map=field_map) == [EXCHANGE]
    with pytest.raises(DistpackError, match="Invalid --field-map 'promt=q'"):
        packer.pack(records, field_map="promt=q")


def test_training_flags_mask_a_turn(packer):
    keys = ("train", "training", "weight", "loss_weight", "loss_mask", "step_loss_mask")
    flags = [*({key: 0} for key in keys), {"masked": True}]
    records = [{"messages": [USER, ANSWER | flag, USER, ANSWER]} for flag in flags]
    assert packer.pack(records) == [f"{QUESTION}A<|stop|>{EXCHANGE}"] * len(flags)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "Q", "completion": "A", "label": False}, "KTO"),
        (build_record(content="A", weight=0.5), "weight is 0.5.*0 or 1"),
        (build_record(content="A", loss_weight=-1), "loss_weight is -1"),
        (build_record(content="A", train_detail=[{"train": False}]), "part of a message"),
        (build_record(content="A", reasoning=[{"text": "R", "train": False}]), "only some"),
        ({"input": "Q", "output": "A", "image": "cat.png"}, "only text is supported"),
        (build_record(content=[{"type": "image_url"}]), "non-text content"),
        ({"messages": [USER | {"train": True}, ANSWER]}, "--train-turns all"),
    ],
)
def test_value_that_cannot_be_honored_is_an_error(packer, record, cause):
    with pytest.raises(DistpackError, match=f"line 1: .*{cause}"):
        packer.run([record])


@pytest.mark.parametrize(
    "expression",
    ["c.function.arguments", "'' + c.function.arguments", "c.function.arguments|tojson"],
)
def test_arguments_are_trained_as_an_object_and_null_content_is_not(packer, expression):
    template = packer.template.replace("c.function.arguments | tojson", expression)
    template = template.replace("{{ m.content }}", "{{ '' + m.content }}")
    records = [
        build_record(content=None, tool_calls=[{"name": "tide", "arguments": arguments}])
        for arguments in ({"port": "Brest"}, '{"port": "Brest"}')
    ]
    assert packer.pack(records, template) == [CALL_TURN] * 2


def test_tool_parameters_stored_as_json_text_are_rendered_as_an_object(packer):
    tool = {"name": "tide", "parameters": {"type": "object"}}
    stored_tool = {**tool, "parameters": '{"type":"object"}'}
    records = [{**build_record(content="A"), "functions": [item]} for item in (tool, stored_tool)]
    template = "{{ (tools or []) | map(attribute='function') | list | tojson }}" + packer.template
    expected = '[{"name": "tide", "parameters": {"type": "object"}}]' + EXCHANGE
    assert packer.pack(records, template) == [expected] * 2


def test_unknown_role_is_reported(packer):
    packer.run([{"messages": [USER, {"role": "assitant", "content": "A"}, USER, ANSWER]}])
    assert "Unknown roles: assitant (1)" in packer.result.summary


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"field_map": ["prompt=qq", "completion=a"]}, "no field 'qq'"),
        ({"task": "text"}, "no field 'text'.*--task chat"),
        ({"template_args": {"add_generation_promt": 1}}, "mean 'add_generation_prompt'"),
    ],
)
def test_wrong_setting_is_named(packer, settings, cause):
    with pytest.raises(DistpackError, match=cause):
        packer.run([{"q": "Q", "a": "A"}], **settings)
