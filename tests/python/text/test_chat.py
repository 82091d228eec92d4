"""Conversations get the chat template's ids, and a loss on the assistant's tokens alone."""

import json
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import decoders

import ringfeed
from helpers.texts import CHAT_ML, conversations, pretrained, trained, write, write_lines

MARKED = CHAT_ML.replace(
    "{{ message.content }}<|im_end|>",
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '' }}",
)
CHAT = [
    {"role": "user", "content": "yes"},
    {"role": "assistant", "content": "<think>hm</think>yes"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "<think>so</think>no"},
]


def read(chats, template=CHAT_ML, **options):
    write_lines("chats.jsonl", chats, "messages")
    return ringfeed.Text("chats.jsonl", pretrained(chat_template=template), chat=True, **options)


def learnt(sample):
    """The text of each run of tokens that count for the loss."""
    tokenizer = trained()
    tokenizer.decoder = decoders.ByteLevel()
    runs = groupby(sample["labels"].tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(run), skip_special_tokens=False) for is_learnt, run in runs if is_learnt]


@pytest.mark.parametrize("template", [CHAT_ML, MARKED], ids=["unmarked", "marked"])
def test_the_labels_are_those_that_transformers_finds_in_a_marked_template(template):
    chats = conversations(12)
    text = read(chats, template)
    for index, chat in enumerate(chats):
        expected = pretrained(chat_template=MARKED).apply_chat_template(
            chat, return_assistant_tokens_mask=True
        )
        ids, mask = expected["input_ids"], expected["assistant_masks"]
        assert text[index]["input_ids"].tolist() == ids
        assert text[index]["labels"].tolist() == [
            id_ if on else -100 for id_, on in zip(ids, mask, strict=True)
        ]


ANSWERS = ["<think>hm</think>yes<|im_end|>", "<think>so</think>no<|im_end|>"]
STYLES = {
    "only the last turn keeps its thoughts": (
        CHAT_ML.replace(
            "message.content", "message.content if loop.last else message.content.split('</think>')[-1]"
        ),
        ["yes<|im_end|>", ANSWERS[1]],
    ),
    "the prompt has more than a turn": (CHAT_ML.replace("assistant\n", "assistant\n[think]"), ANSWERS),
    "the conversation has an end token": (
        CHAT_ML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
        ANSWERS,
    ),
    "there is no prompt": (CHAT_ML.partition("{% if")[0], ANSWERS),
    "there are no special tokens": (
        CHAT_ML.replace("<|im_start|>", "# ").replace("<|im_end|>", ""),
        ["<think>hm</think>yes\n", "<think>so</think>no\n"],
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_the_assistants_tokens_are_found_in_templates_of_any_usual_style(style):
    template, expected = STYLES[style]
    sample = read([CHAT], template)[0]
    assert (
        sample["input_ids"].tolist()
        == pretrained(chat_template=template).apply_chat_template(CHAT)["input_ids"]
    )
    assert learnt(sample) == expected


def test_parquet_gives_the_same_as_json_lines_and_the_template_gets_the_tools():
    template = "{{ tools | tojson }}" + CHAT_ML.replace(
        "message.role", "message.name | default(message.role)"
    )
    chat, tools = [CHAT[0] | {"name": "ann"}, *CHAT[1:]], [{"name": "add", "arguments": 2}]
    pq.write_table(pa.Table.from_pylist([{"messages": chat, "tools": tools}]), "chats.parquet")
    write("chats.jsonl", json.dumps({"messages": chat, "tools": tools}).encode())
    tokenizer = pretrained(chat_template=template)
    for path in ("chats.parquet", "chats.jsonl"):
        sample = ringfeed.Text(path, tokenizer, chat=True)[0]
        assert sample["input_ids"].tolist() == tokenizer.apply_chat_template(chat, tools)["input_ids"]
        assert learnt(sample) == ANSWERS


@pytest.mark.parametrize(
    ("chat", "template", "problem"),
    [
        ("hello", CHAT_ML, "its `messages` is text, not a list of messages"),
        ([{"from": "gpt", "value": "hi"}], CHAT_ML, 'an object with a "role"'),
        (CHAT[:1], CHAT_ML, "nothing to learn"),
        (CHAT, "{{ raise_exception('too long') if messages[2:] }}" + CHAT_ML, "refuses it .*too long"),
        (CHAT, "{{ messages | length > 2 }}" + CHAT_ML, "changes earlier turns"),
    ],
)
def test_a_conversation_whose_loss_is_unclear_is_a_bad_line(chat, template, problem):
    with pytest.raises(ValueError, match=f"line 2 of .*{problem}"):
        read([CHAT[:2], chat], template)
    with pytest.warns(RuntimeWarning, match=problem):
        assert len(read([CHAT[:2], chat], template, on_error="skip")) == 1


def test_a_changed_template_is_noticed_and_a_missing_one_is_refused():
    tokenizer, path = pretrained(), write_lines("chats.jsonl", [CHAT], "messages")
    first = ringfeed.Text(path, tokenizer, chat=True)
    tokenizer.chat_template = "<s>" + CHAT_ML
    assert ringfeed.Text(path, tokenizer, chat=True)[0]["input_ids"].tolist() == [2, *first[0]["input_ids"]]
    with pytest.raises(ValueError, match="no chat template"):
        read([CHAT], None)
    with pytest.raises(TypeError, match="need a transformers tokenizer"):
        ringfeed.Text(path, trained(), chat=True)


def test_packed_conversations_keep_their_labels_and_get_no_end_token():
    text = read(conversations(6))
    row = ringfeed.Pack(text, int(text.lengths.sum()))[0]
    for name in ("input_ids", "labels"):
        assert row[name].tolist() == [id_ for sample in text for id_ in sample[name].tolist()]
