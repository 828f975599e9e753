"""Parquet, CSV and JSON Lines, with pictures, numbers or text."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from normcheck import InputError
from support import models
from support.feeding import fed, pattern, picture, png, taking

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "a", "good", "bad", "film", ","]
BERT = "int64[n,t] input_ids, int32[n,t] attention_mask, int64[n,t] token_type_ids"


def parquet(path, names=None, **columns):
    """As Hugging Face's `to_parquet` writes it."""
    features = {"label": {"names": names, "_type": "ClassLabel"}} if names else {}
    table = pa.table(columns).replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=2)
    return path


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def stored(*pictures):
    return [{"bytes": png(np.full((4, 4), one) if isinstance(one, int) else one), "path": None} for one in pictures]


@pytest.fixture
def grey(tmp_path):
    return taking(tmp_path / "net", "float[n,1,4,4] x")


def levels(got):
    return [int(row.max()) for row in got.rows()]


def test_shards_with_pictures_and_class_names(grey, tmp_path):
    old_paths = ["/cache/a.png"] * 3
    names = ["zebra", "ant", "bee"]
    for shard, images, labels in ((0, stored(1, 2, 3), [2, 0, -1]), (1, [*stored(4), None, *stored(6)], [1, 1, 0])):
        path = tmp_path / f"repo/data/test-0000{shard}-of-00002.parquet"
        parquet(path, names, image_file_path=old_paths, image=images, label=labels)
    written(tmp_path / "repo/README.md", "# Insects")
    picture(tmp_path / "repo/figure.png")
    got = fed(grey, tmp_path / "repo")
    assert (levels(got), got.labels, got.dataset.classes) == ([1, 2, 4, 6], [2, 0, 1, 0], names)
    assert list(got.unreadable) == [2, 4]
    assert "row 3: it has no label" in got.unreadable[2]
    assert [bool(one.picture) for one in got.dataset.previews([5, 4])] == [True, False]
    few = fed(grey, tmp_path / "repo", limit=3, classes=written(tmp_path / "c.txt", "ant\nbee\nzebra"))
    assert set(zip(levels(few), few.labels, strict=True)) <= {(1, 1), (2, 2), (4, 0), (6, 2)}
    parquet(tmp_path / "repo/data/train-00000-of-00001.parquet", image=stored(1))
    with pytest.raises(InputError, match="splits"):
        fed(grey, tmp_path / "repo")


def test_a_split_whose_labels_are_withheld_is_unlabelled(grey, tmp_path):
    got = fed(grey, parquet(tmp_path / "t.parquet", ["a", "b"], image=stored(1, 2), label=[-1, -1]))
    assert (got.dataset.label_kind, levels(got)) == (None, [1, 2])
    assert "-1" in got.dataset.warnings[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,label\nimg/b.png,dog\nimg\\a.png,cat\nimg/gone.png,cat\n"),
        (
            "metadata.jsonl",
            '{"file_name": "img/b.png", "label": "dog"}\n\n{"file_name": "./img/a.png", "label": "cat"}\n{"file_na\n',
        ),
        ("val.json", json.dumps([{"image": {"path": f"img/{n}.png"}, "label": n == "b"} for n in ("b", "a", "gone")])),
    ],
)
def test_pictures_by_their_paths(grey, tmp_path, name, content):
    for level, own in enumerate("abc"):
        picture(tmp_path / f"val/img/{own}.png", level)
    table = written(tmp_path / "val" / name, content)
    got = fed(grey, table.parent if name.startswith("metadata") else table)
    assert (levels(got), got.labels, list(got.unreadable), got.names[0]) == ([1, 0], [1, 0], [2], "row 1 (img/b.png)")
    assert ("img/c.png" in "".join(got.dataset.warnings)) == name.startswith("metadata")


def test_masks_and_clean_pictures_are_cut_as_their_inputs_are(tmp_path):
    mask, clean = pattern(8, 6)[..., 0] % 5, pattern(16, 12)
    model = taking(tmp_path, "float[n,3,4,4] x", "float[n,3,?,?] y")
    masks = parquet(tmp_path / "m.parquet", image=stored(pattern(8, 6)), annotation=stored(mask))
    assert fed(model, masks).labels == [mask.tolist()]
    assert fed(model, masks, image_resize=6).labels == [mask[1:5, 2:6].tolist()]
    assert fed(model, masks, image_resize=3).labels[0][3] == [255] * 4
    config = written(tmp_path / "ade.json", '{"size": 4, "do_reduce_labels": true}')
    assert fed(model, masks, preprocessor=config).labels == [np.where(mask, mask - 1, 255).tolist()]
    binary = parquet(tmp_path / "b.parquet", image=stored(pattern(8, 6)), label=stored((mask > 1) * 255))
    assert fed(model, binary).labels == [(mask > 1).tolist()]
    pairs = parquet(tmp_path / "c.parquet", image=stored(pattern(8, 6)), label=stored(clean))
    (item,) = fed(model, pairs, image_resize=6, image_scale="1/255").items
    assert np.allclose(item.label, clean[2:10, 4:12].transpose(2, 0, 1) / 255)
    assert item.peak == pytest.approx(1)
    assert fed(model, pairs).items[0].label[0, 0, 0] == Image.fromarray(clean).resize((8, 8), 2).getpixel((0, 0))[0]
    assert "colours" in fed(model, pairs, metric=["miou"]).unreadable[0]


def test_lists_and_columns_named_after_inputs(tmp_path):
    model = taking(tmp_path, "float[n,2,2] a, int64[n,t] b")
    rows = {"B": [[1, 2], [3, 4], [5]], "a": [[[1, 2], [3, 4.5]]] * 3, "label": [[0.5, 1]] * 3}
    lines = "\n".join(json.dumps({key: values[at] for key, values in rows.items()}) for at in range(3))
    cells = "".join(f'"{b}","[[1.  2. ]\n [3.  4.5]]",[0.5 1. ]\n' for b in rows["B"])
    tables = parquet(tmp_path / "t.parquet", **rows), written(tmp_path / "t.jsonl", lines)
    for table in (*tables, written(tmp_path / "t.csv", f"B,a,label\n{cells}")):
        got = fed(model, table)
        assert [batch.inputs["b"].tolist() for batch in got.batches] == [[[1, 2], [3, 4]], [[5]]]
        assert (np.array(got.rows("a")).tolist(), got.labels) == (rows["a"], rows["label"])


@pytest.mark.parametrize(
    "content",
    [
        "a,b,label\n1.5,1200,10\n-2,0.25,9\n",
        "\ufeffID; A ;B;Label;;\r\n1;1,5;1.200;10,0;;\r\n;;;;;\r\n2;-2;0,25;9;;\r\n\r\n",
        'sep=;\nMeasurements, June;;\n\na;b;label\n"1.5";"1,200";10\na;b;label\n\u22122;.25; 9\n',
        "a\tb\tlabels\r1.5\t1 200\t10\r-2\t2.5e-1\t9".encode("utf-16"),
        ",a,b,class\n0,1.5,1200,10\n1,-2,0.25,9\n",
        "a,b,label,remark\n1.5,1200,10,tall\n(2),0.25,9,\nTotal,1200.25,19,\n",
        "label, 0, 1\n10, 1.5, 1200\n9, -2, 0.25\n",
    ],
)
def test_features_as_spreadsheets_save_them(tmp_path, content):
    got = fed(taking(tmp_path, "float[n,2] x"), written(tmp_path / "t.csv", content))
    assert (np.array(got.rows()).tolist(), got.labels, got.unreadable) == ([[1.5, 1200], [-2, 0.25]], [10, 9], {})


def test_rows_that_cannot_be_read_are_counted_and_change_no_class(tmp_path):
    content = "a,b,label\n1,2,10\n1,,9\n1,two,9\n1,2,9,4\n1,2,\n3,4,9\n1,2,N/A\n9,14,Total\n"
    got = fed(taking(tmp_path, "float[n,2] x"), written(tmp_path / "t.csv", content))
    assert (got.dataset.size, got.labels, list(got.unreadable)) == (8, [10, 9], [1, 2, 3, 4, 6, 7])
    assert "'two'" in got.unreadable[2]


def test_a_label_in_another_spelling_is_no_new_class(tmp_path):
    def read(*labels):
        table = written(tmp_path / "t.csv", "x,label\n" + "".join(f"1,{label}\n" for label in labels))
        return fed(taking(tmp_path, "float[n,1] x"), table)

    got = read("dog", "Dog ", "café", "cafe\u0301", "dog.", "ant")
    assert (got.labels, got.dataset.classes) == ([2, 2, 1, 1, 2, 0], ["ant", "café", "dog"])
    assert "Dog" in got.dataset.warnings[0]
    assert read("a", "A", "C++", "C").labels == [3, 0, 2, 1]


@pytest.mark.parametrize(
    ("content", "word"),
    [
        ("a;b;label\n1,200;3;0\n", "1,200"),
        ("1.5,2,0\n3,4,1\n", "header"),
        ("a,A,label\n1,2,0\n", "2 columns"),
        ('a,b,label\n1,2,"0\n3,4,1\n', "line 2"),
        ("a,b,label\n1,2,café\n".encode("cp1252"), "UTF-8"),
        ("a,b,c,label\n1,2,3,0\n", r"\[3\]"),
        ("a,b,label\n", "no samples"),
        ("file_name,label\ngone.png,0\n", "gone.png"),
    ],
)
def test_tables_that_are_not_clear(tmp_path, content, word):
    with pytest.raises(InputError, match=word):
        fed(taking(tmp_path, "float[n,2] x"), written(tmp_path / "t.csv", content))


@pytest.fixture
def tokenizer(tmp_path):
    """It lies beside the models, and has padding and truncation of its own."""

    def piece(name, kind=0):
        return {"SpecialToken" if name in WORDS else "Sequence": {"id": name, "type_id": kind}}

    single = [piece("[CLS]"), piece("A"), piece("[SEP]")]
    content = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 7, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 7}, "direction": "Left", "pad_id": 3, "pad_type_id": 0, "pad_token": "[PAD]"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, piece("B", 1), piece("[SEP]", 1)],
            "special_tokens": {word: {"id": word, "ids": [WORDS.index(word)], "tokens": [word]} for word in WORDS[1:3]},
        },
        "model": {"type": "WordLevel", "unk_token": "[UNK]", "vocab": {word: n for n, word in enumerate(WORDS)}},
    }
    return written(tmp_path / "tokenizer.json", json.dumps(content))


def test_text_is_padded_on_the_right_to_the_longest_of_its_batch(tmp_path, tokenizer):
    table = written(tmp_path / "t.csv", f'idx,Sentence,label\n0,"good , good",1\n1,bad,0\n2,,0\n3,{"a " * 20},1\n')
    got = fed(taking(tmp_path, f"{BERT}, int64[n,t] position_ids"), table, batch=2)
    first, last = (batch.inputs for batch in got.batches)
    assert first["input_ids"].tolist() == [[1, 5, 8, 5, 2], [1, 6, 2, 3, 3]]
    assert (first["attention_mask"].dtype, first["attention_mask"][1].tolist()) == ("int32", [1, 1, 1, 0, 0])
    assert first["position_ids"][0].tolist() == [0, 1, 2, 3, 4]
    assert last["input_ids"].tolist() == [[1, 4, 4, 4, 4, 4, 2]]
    assert ([item.tokens for item in got.items], list(got.unreadable)) == ([5, 3, 7], [2])
    assert got.dataset.previews([0])[0].text == "good , good"


def test_pairs_fixed_lengths_and_models_without_a_mask(tmp_path, tokenizer):
    pairs = written(tmp_path / "p.tsv", 'premise\thypothesis\tlabel\n"a\tbad film\t0\n')
    inputs = fed(taking(tmp_path, BERT.replace("n,t", "2,9")), pairs).batches[0].inputs
    assert inputs["input_ids"].tolist() == [[1, 0, 4, 2, 6, 7, 2, 3, 3]] * 2
    assert inputs["token_type_ids"][0].tolist() == [0, 0, 0, 0, 1, 1, 1, 0, 0]
    texts = parquet(tmp_path / "t.parquet", text=["good", "bad", "a film"])
    got = fed(taking(tmp_path, "int64[n,t] x"), texts)
    assert [batch.inputs["x"].tolist() for batch in got.batches] == [[[1, 5, 2], [1, 6, 2]], [[1, 4, 7, 2]]]
    assert fed(taking(tmp_path, "string[n,1] x"), texts).batches[0].inputs["x"].tolist()[2] == ["a film"]
    elsewhere = taking(tmp_path / "net", BERT)
    with pytest.raises(InputError, match="--tokenizer"):
        fed(elsewhere, texts)
    assert fed(elsewhere, texts, tokenizer=tmp_path).items[2].tokens == 4
    with pytest.raises(InputError, match=r"p\.tsv"):
        fed(elsewhere, texts, tokenizer=pairs)


def test_text_is_cut_to_the_models_table_of_positions(tmp_path, tokenizer):
    graph = """(int64[n,t] input_ids) => (float[n,t,2] y) {
        words = Gather(table, input_ids) \n length = Shape<start=1>(input_ids)
        places = Slice(positions, zero, length) \n y = Add(words, places) }"""
    weights = {"table": np.zeros((9, 2), "f4"), "positions": np.zeros((11, 2), "f4"), "zero": [0]}
    got = fed(models.save(tmp_path / "m.onnx", graph, weights), parquet(tmp_path / "t.parquet", text=["a " * 30]))
    assert got.items[0].tokens == 11
