"""Probes find the form in which a template takes each kind of content."""

import json

import pytest
from support.chats import build_chat

from distpack import DistpackError

USER, ANSWER = build_chat("Q", "A")
QUESTION = "<|go|>user:Q<|stop|><|go|>assistant:"
CALL = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {}}]}
CALL_TURN = "<call>tide {}</call><|stop|>"
REASONING_RECORD = {"messages": [USER, ANSWER | {"reasoning": "R"}]}


def test_template_that_requires_tools_does_not_train_its_trailer(packer):
    template = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + packer.template
    template = template.replace("{% if add_gen", "<|go|>system:Act<|stop|>{% if add_gen")
    record = {"messages": [USER, ANSWER], "tools": [{"name": "tide"}]}
    assert packer.pack([record], template) == [f"tide{QUESTION}[A<|stop|>]<|go|>system:Act<|stop|>"]


@pytest.mark.parametrize(
    "expression", ["m.content", "m.content|tojson if m.role == 'tool' else m.content"]
)
def test_tool_result_object_is_rendered_as_json(packer, expression):
    template = packer.template.replace("{{ m.content }}", "{{ " + expression + " }}")
    result = {"role": "tool", "content": {"high": True}}
    [text] = packer.pack([{"messages": [USER, CALL, result, ANSWER]}], template)
    assert 'tool:{"high": true}<|stop|>' in text


def test_reasoning_is_passed_as_a_content_part_if_the_template_requires_it(packer):
    template = packer.template.replace("m.reasoning_content", "false").replace(
        "{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ part.text or '<think>' + part.thinking + '</think>' }}{% endfor %}{% endif %}",
    )
    assert packer.pack([REASONING_RECORD], template) == [f"{QUESTION}[<think>R</think>A<|stop|>]"]


def test_dropped_reasoning_names_the_variable_that_enables_it(packer):
    template = packer.template.replace("if m.reasoning_content", "if thinking and m.reasoning")
    with pytest.raises(DistpackError, match="""--template-args '{"thinking": true}'"""):
        packer.run([REASONING_RECORD], template)


def test_template_without_calls_reports_them_as_dropped(packer):
    template = "{% for m in messages %}<|go|>{{ m.role + m.content }}<|stop|>{% endfor %}"
    with pytest.raises(DistpackError, match="drops the tool calls of message 2"):
        packer.run([{"messages": [USER, CALL]}], template)


def test_turn_does_not_start_inside_a_tag(packer):
    template = (
        packer.template.replace("add_generation_prompt", "false")
        .replace(
            "{{ m.content }}",
            "{% if m.role == 'assistant' and m.content %}<answer>{% endif %}{{ m.content }}",
        )
        .replace("call>", "action>")
    )
    expected = f"{QUESTION}[{CALL_TURN}]".replace("call>", "action>")
    assert packer.pack([{"messages": [USER, CALL]}], template) == [expected]


def test_template_is_read_from_a_json_file(packer, tmp_path):
    path = tmp_path / "chat_template.json"
    path.write_text(json.dumps({"chat_template": packer.template}))
    records = [{"messages": [USER, ANSWER]}]
    assert packer.pack(records, None, chat_template=path) == [f"{QUESTION}[A<|stop|>]"]


def test_tag_that_the_preamble_quotes_keeps_its_id_in_an_answer(packer):
    record = {"messages": build_chat("Q", "<call>tide</call><|go|>")}
    packer.pack([record], "Write calls in <call></call>." + packer.template)
    ids = packer.sequences[0]["input_ids"]
    assert [ids.count(packer.token_to_id(token)) for token in ("<call>", "<|go|>")] == [2, 2]
