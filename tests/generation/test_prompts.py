"""Prompts as people type and save them."""

import shutil

import pytest

from normcheck import InputError
from support import decoders
from support.running import plan_of


@pytest.fixture
def model(original, tmp_path):
    decoders.tokenizer(tmp_path)
    (tmp_path / "onnx").mkdir()
    return shutil.copy(original, tmp_path / "onnx/model.onnx")


def tokens(model, file=None, **options):
    plan = plan_of(model, "openvino:cpu", {"prompts": file}, **{"generate": 4} | options)
    return [prompt.tokens for prompt in plan.language.prompts]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", b"w1 w2\nw3\n"),
        ("P.TXT", b"\xef\xbb\xbfw1 w2\r\n\r\n  \r\nw3"),
        ("prompts", b"Prompts\rw1 w2\rw3\r"),
        ("p.jsonl", b'{"prompt": "w1 w2", "id": 7}\r\n\n{"Text": "w3"}\n'),
        ("p.txt", b'{"text": "w1\\nw2"}\n{"input_ids": [3]}\n'),
        ("p.JSONL", b'"w1 w2"\n[3]\n'),
        ("p.json", b'[\n "w1 w2",\n {"prompt": "w3"}\n]'),
    ],
)
def test_a_file_gives_the_same_prompts_however_it_is_saved(name, content, model, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert tokens(model, tmp_path / name, prompt="w4") == [[4], [1, 2], [3]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.txt", b"\n \n", "no prompts"),
        ("p.txt", "w1 é".encode("cp1252"), "UTF-8"),
        ("p.txt", "w1".encode("utf-16-le"), "UTF-8"),
        ("p.jsonl", b'{"prompt": "w1"}\n{"prompt": "w2"', "line 2"),
        ("p.jsonl", b'{"messages": []}', "'messages'"),
        ("p.jsonl", b'{"prompt": " "}', "prompt 1 has no tokens"),
        ("p.jsonl", b"[1, 96]", "token 96"),
        ("p.csv", b"id,prompt\n1,w1\n", "table"),
    ],
)
def test_a_bad_file_names_its_cause(name, content, cause, model, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        tokens(model, tmp_path / name)


def test_with_no_tokenizer_ids_are_drawn_by_the_seed_and_text_is_refused(original):
    assert tokens(original) == tokens(original) != tokens(original, seed=1)
    assert all(0 <= token < decoders.VOCABULARY for prompt in tokens(original) for token in prompt)
    with pytest.raises(InputError, match="--tokenizer"):
        tokens(original, prompt="w1")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"generate": None, "prompt": "w1"}, "needs --generate"),
        ({"generate": None, "checks": ["cache"]}, "needs --generate"),
        ({"generate": 65}, "takes 64 tokens"),
        ({"sweep": [{"batch_size": [2]}]}, "--sweep"),
        ({"shapes": {"lenght": [2]}}, "lenght"),
    ],
)
def test_options_that_would_be_ignored_are_refused(options, cause, model):
    with pytest.raises(InputError, match=cause):
        tokens(model, **options)
