"""Folders of pictures, and the order of their classes."""

import json
import os
import shutil
import zipfile
from collections import Counter

import numpy as np
import pytest

from normcheck import InputError
from support import digits
from support.feeding import fed, picture, taking


@pytest.fixture
def model(tmp_path):
    return taking(tmp_path / "net", "float[n,1,4,4] x")


def classes(folder, *names):
    """One picture in each class, whose level is its place among the names."""
    for level, name in enumerate(names):
        picture(folder / name / "a.png", level)
    return folder


def numbers(got):
    """The number that each of the names of `classes` got."""
    by_level = {int(row.max()): label for row, label in zip(got.rows(), got.labels, strict=True)}
    return [by_level[level] for level in sorted(by_level)]


def test_folders_and_arrays_give_the_digits_alike(tmp_path):
    pictures, labels = (array[:60] for array in digits.held_out())
    model = digits.model(tmp_path / "m.onnx")
    got = fed(model, digits.class_folders(tmp_path / "val", 60))
    order = np.argsort(labels, kind="stable")
    assert got.labels == labels[order].tolist()
    assert np.array_equal(got.rows("pixels"), pictures[order, None])
    assert (got.items[0].file_size, got.items[0].label.shape) == ((8, 8), ())
    assert "0 to 255" in got.feed.preprocessing
    assert np.array_equal(fed(model, digits.npz(tmp_path / "d.npz", 60)).rows("pixels"), pictures[:, None])


def test_every_file_is_a_sample_or_is_named(model, tmp_path):
    val = classes(tmp_path / "val", "cat", "dog")
    for name in ("cat/deep/er/b.JPG", "cat/c.tiff", "dog/d.gif", "stray.png"):
        picture(val / name)
    picture(val / "dog/no_suffix", format="PNG")
    picture(val / os.fsdecode(b"dog/caf\xe9.png"))
    for name in (".DS_Store", "cat/Thumbs.db", "cat/._a.png", "__MACOSX/cat/a.png", "cat/notes.txt", "counts.csv"):
        (val / name).parent.mkdir(exist_ok=True, parents=True)
        (val / name).write_text("class,count\ncat,3\n")
    (val / "cat/cut.png").write_bytes((val / "cat/a.png").read_bytes()[:45])
    (val / "dog/gone.png").symlink_to("nowhere")
    os.mkfifo(val / "dog/pipe.png")
    got = fed(model, val)
    assert (got.dataset.size, got.labels, got.dataset.classes) == (10, [0, 0, 0, 1, 1, 1, 1], ["cat", "dog"])
    assert [text.partition(":")[0] for text in got.unreadable.values()] == [
        "cat/cut.png",
        "dog/gone.png",
        "dog/pipe.png",
    ]
    assert sorted([*got.unreadable, *(item.index for item in got.items)]) == list(range(10))
    json.dumps(got.names, ensure_ascii=False).encode()
    said = " ".join(got.dataset.warnings)
    assert all(name in said for name in ("stray.png", "notes.txt", "counts.csv"))
    assert not any(name in said for name in ("DS_Store", "Thumbs", "MACOSX", "._a"))


@pytest.mark.parametrize("inside", ["", "val/", "download/val/"])
def test_a_zip_is_its_folder(model, tmp_path, inside):
    val = classes(tmp_path / "val", "dog", "cät")
    with zipfile.ZipFile(tmp_path / "val.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in val.rglob("*"):
            archive.write(path, inside + str(path.relative_to(val)))
        archive.writestr("__MACOSX/val/._a.png", "fork")
    got = fed(model, tmp_path / "val.zip")
    assert (numbers(got), got.dataset.classes, got.unreadable) == ([1, 0], ["cät", "dog"], {})


def test_a_flat_folder_has_no_labels_and_an_empty_class_keeps_its_place(model, tmp_path):
    got = fed(model, picture(tmp_path / "flat/a.png").parent)
    assert (got.dataset.label_kind, got.items[0].label) == (None, None)
    (classes(tmp_path / "val", "a", "c") / "b").mkdir()
    assert numbers(fed(model, tmp_path / "val")) == [0, 2]
    assert numbers(fed(model, classes(tmp_path / "vehicles", "bus", "train", "van"))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("folders", "word"),
    [
        (("train/cat", "val/cat", "test/cat"), "splits"),
        (("train2017", "val2017"), "splits"),
        (("images", "masks"), "table"),
        ((), "no samples"),
    ],
)
def test_folders_that_are_no_classes(model, tmp_path, folders, word):
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match=word):
        fed(model, classes(tmp_path / "data", *folders))


def test_a_loop_of_links_and_a_folder_of_broken_files(model, tmp_path):
    val = classes(tmp_path / "val", "a", "b")
    (val / "a/up").symlink_to(val)
    with pytest.raises(InputError, match="link"):
        fed(model, val)
    (val / "a/up").unlink()
    for path in val.rglob("*.png"):
        path.write_text("version https://git-lfs")
    with pytest.raises(InputError, match=r"a/a\.png"):
        fed(model, val)


def test_numbers_are_numbers_and_names_are_sorted_as_torchvision_does(model, tmp_path):
    got = fed(model, classes(tmp_path / "numbered", "10", "9", "002"))
    assert (numbers(got), len(got.dataset.classes)) == ([10, 9, 2], 11)
    got = fed(model, classes(tmp_path / "named", "b10", "b9", "a", "Z"))
    assert numbers(got) == [2, 3, 1, 0]
    assert "sorted" in got.dataset.class_order
    assert "0 is 'Z'" in got.dataset.class_order


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "tench\nfox\nsea lion\n"),
        ("c.txt", "\ufeffTench \r\n\r\nfox\r\nSea_Lion"),
        ("c.txt", "tench\nfox\nsea lion\n".encode("utf-16")),
        ("c.txt", "n01440764 tench, Tinca tinca\nn02119022 red fox, Vulpes vulpes\nn02077923 sea lion\n"),
        ("c.txt", "{0: 'tench, Tinca tinca',\n 1: 'fox',\n 2: 'sea lion'}"),
        ("c.csv", 'id;name\n2;"sea lion"\n0;tench\n1;fox\n;\n'),
        ("c.json", '["tench", "fox", "sea lion"]'),
        ("c.json", '{"sea lion": 2, "tench": 0, "fox": 1}'),
        ("c.json", '{"0": ["n01440764", "tench"], "1": ["n02119022", "fox"], "2": ["n02077923", "sea_lion"]}'),
        ("config.json", '{"hidden": 3, "id2label": {"2": "sea lion", "1": "fox", "0": "tench, Tinca tinca"}}'),
    ],
)
def test_a_given_order_wins(model, tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    got = fed(model, classes(tmp_path / "val", "sea lion", "tench"), classes=tmp_path / name)
    assert (numbers(got), len(got.dataset.classes)) == ([2, 0], 3)
    assert name in got.dataset.class_order


def test_orders_by_wordnet_id_and_by_number(model, tmp_path):
    listed = tmp_path / "classes.txt"
    listed.write_text("n02012849 crane\nn01440764 tench\nn03126707 crane\n")
    assert numbers(fed(model, classes(tmp_path / "ids", "n03126707", "n01440764"), classes=listed)) == [2, 1]
    got = fed(model, classes(tmp_path / "numbered", "1", "2"), classes=listed)
    assert (numbers(got), got.dataset.classes[1]) == ([1, 2], "tench")
    for names, word in ((("crane", "tench"), "both 0 and 2"), (("owl", "tench"), "owl"), (("1", "3"), "class 3")):
        shutil.rmtree(tmp_path / "val", ignore_errors=True)
        with pytest.raises(InputError, match=word):
            fed(model, classes(tmp_path / "val", *names), classes=listed)
    # A model that was trained through ImageFolder has 10 before 2.
    listed.write_text("1\n10\n2\n")
    assert numbers(fed(model, classes(tmp_path / "as_text", "1", "2", "10"), classes=listed)) == [0, 2, 1]


def test_the_models_own_config_counts_only_if_it_names_every_class(model, tmp_path):
    val, config = classes(tmp_path / "val", "cat", "dog"), model.with_name("config.json")
    for content, expected in (({"0": "Dog", "1": "Cat"}, [1, 0]), ({"0": "dog", "1": "LABEL_1"}, [0, 1])):
        config.write_text(json.dumps({"id2label": content}))
        assert numbers(fed(model, val)) == expected
    config.write_text('{"hidden_size": 8}')
    assert numbers(fed(model, val)) == [0, 1]


def test_a_limit_is_seeded_and_keeps_each_classes_share(tmp_path):
    labels = np.repeat([0, 1, 2, 3], [600, 300, 98, 2])
    np.savez(tmp_path / "d.npz", x=np.arange(1000.0)[:, None], label=labels)
    model = taking(tmp_path, "float[n,1] x")
    one, same, other = (fed(model, tmp_path / "d.npz", limit=51, seed=seed) for seed in (1, 1, 2))
    assert Counter(one.labels) == Counter(other.labels) == {0: 30, 1: 15, 2: 5, 3: 1}
    assert one.names == same.names != other.names
    assert (one.dataset.size, one.dataset.total, [item.index for item in one.items]) == (51, 1000, list(range(51)))
    assert one.names == [f"sample {row[0]:.0f}" for row in one.rows()]
    assert one.labels == [labels[int(row[0])] for row in one.rows()]
    assert len(set(fed(model, tmp_path / "d.npz", limit=3).labels)) == 3
    assert fed(model, tmp_path / "d.npz", limit=5000).dataset.size == 1000
