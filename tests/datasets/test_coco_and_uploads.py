"""COCO's files, and a data set's way to a worker."""

import hashlib
import json
import os
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from normcheck import InputError
from normcheck.cache import digests
from normcheck.datasets.packing import Bundle
from normcheck.plan.flags import JobFlags
from normcheck.plan.jobfile import read_job_file
from normcheck_api.access.limits import bounded_plan
from normcheck_api.settings import Settings
from support import digits
from support.feeding import fed, pattern, picture, read, request, taking


@pytest.fixture
def model(tmp_path):
    return taking(tmp_path / "net", "float[n,3,8,8] x")


def coco(path, pictures):
    for name in ("a.png", "b.png"):
        picture(pictures / name, pattern(20, 10))
    content = {
        "images": [
            {"id": 70 - n, "file_name": f"{name}.png", "width": 20, "height": 10} for n, name in enumerate("abc")
        ],
        "categories": [{"id": 1, "name": "person"}, {"id": 4, "name": "motorcycle"}, {"id": 5, "name": "airplane"}],
        "annotations": [
            {"image_id": 70, "category_id": 4, "bbox": [1, 2, 3, 4], "area": 9.5, "iscrowd": 1, "segmentation": [[1]]},
            {"image_id": 70, "category_id": 1, "bbox": [0, 0, 5, 2]},
        ],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def on_a_worker(job, folder):
    """Read the job from blobs with no suffix, as `submit` would send them."""
    folder.mkdir(exist_ok=True)
    for file in job.spec.files():
        if bundle := job.bundles.get(file.sha256):
            with (folder / file.sha256).open("wb") as blob:
                bundle.write(blob.write)
        else:
            shutil.copy(job.locate(file), folder / file.sha256)
        assert hashlib.sha256((folder / file.sha256).read_bytes()).hexdigest() == file.sha256
    return read(job, lambda file: folder / file.sha256)


def assert_same_on_a_worker(job, folder):
    here, there = read(job), on_a_worker(job, folder / "blobs")
    assert np.array_equal(here.rows(), there.rows())
    for fact in ("names", "labels"):
        assert getattr(here, fact) == getattr(there, fact)
    assert (here.unreadable.keys(), here.dataset.warnings) == (there.unreadable.keys(), there.dataset.warnings)
    assert here.dataset.classes == there.dataset.classes
    return there


@pytest.mark.parametrize("pictures", ["annotations", "annotations/images", "val2017", "images/val2017"])
def test_coco_with_its_pictures_in_the_usual_places(model, tmp_path, pictures):
    path = coco(tmp_path / "coco/annotations/instances_val2017.json", tmp_path / "coco" / pictures)
    for typed in (path, tmp_path / "coco"):
        got = assert_same_on_a_worker(request(model, typed), tmp_path)
        assert got.labels == [[[1, 2, 4, 6, 4, 1, 9.5], [0, 0, 5, 2, 1, 0, 10]], []]
        assert (got.dataset.label_kind, got.dataset.classes) == (
            "boxes",
            ["", "person", "", "", "motorcycle", "airplane"],
        )
        assert (got.items[0].file_size, got.items[0].fed_size, got.items[1].label.shape) == ((20, 10), (8, 8), (0, 7))
        assert "c.png" in got.unreadable[2]


def test_coco_is_never_cropped_and_can_be_renumbered(model, tmp_path):
    path = coco(tmp_path / "val/boxes.json", tmp_path / "val")
    (tmp_path / "yolo.names").write_text("person\nbicycle\nmotorbike\n")
    got = fed(model, path, classes=tmp_path / "yolo.names", image_resize=10)
    assert [box[4] for box in got.labels[0]] == [2, 0]
    assert np.array_equal(got.rows()[0].transpose(1, 2, 0), Image.fromarray(pattern(20, 10)).resize((8, 8), 2))
    detr = taking(tmp_path, "float[n,3,h,w] x, int64[n,h,w] pixel_mask")
    inputs = fed(detr, path, image_resize=5).batches[0].inputs
    assert (inputs["x"].shape, inputs["pixel_mask"].tolist()) == ((1, 3, 5, 10), np.ones((1, 5, 10)).tolist())
    text = path.read_text()
    for broken, word in (
        (text.replace("bbox", "box"), "bbox"),
        (text[:-9], "JSON"),
        (text.replace(".png", ".jpg"), "a.jpg"),
    ):
        path.write_text(broken)
        with pytest.raises(InputError, match=word):
            fed(model, path)


def test_a_folders_hash_is_of_its_content_and_is_remembered(model, tmp_path, monkeypatch):
    def sha256(folder):
        return request(model, folder).spec.dataset.sha256

    val = digits.class_folders(tmp_path / "val", 12)
    (val / "empty").mkdir()
    (val / "1/notes.txt").write_text("private")
    (val / "1/gone.png").symlink_to("nowhere")
    job = request(model, val)
    assert (job.locate(job.spec.dataset), job.spec.dataset.filename) == (val, "val")
    assert len(assert_same_on_a_worker(job, tmp_path).unreadable) == 1
    assert b"private" not in (tmp_path / "blobs" / job.spec.dataset.sha256).read_bytes()
    copy = shutil.copytree(val, tmp_path / "copy", symlinks=True, copy_function=shutil.copy)
    (copy / ".DS_Store").touch()
    monkeypatch.setattr(digests, "_TICK_SECONDS", 0)
    assert sha256(copy) == job.spec.dataset.sha256
    with monkeypatch.context() as unwritten:
        unwritten.delattr(Bundle, "write")
        assert sha256(copy) == job.spec.dataset.sha256
    changed = next(copy.glob("1/0*.png"))
    status = changed.stat()
    changed.write_bytes(changed.read_bytes()[:-1] + b"!")
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert sha256(copy) != job.spec.dataset.sha256


def test_a_table_brings_its_pictures_and_nothing_else(model, tmp_path):
    pictures = [picture(tmp_path / name, level) for level, name in enumerate(("t/a.png", "up/b.png", ".cache/c.png"))]
    (tmp_path / "key").write_text("secret")
    (tmp_path / "t/link.png").symlink_to(tmp_path / "key")
    table = tmp_path / "t/val.csv"
    table.write_text(f"image,label\na.png,0\n../up/b.png,1\n{pictures[2]},2\n../key,0\nlink.png,0\n")
    job = request(model, table)
    got = assert_same_on_a_worker(job, tmp_path)
    assert (got.labels, list(got.unreadable)) == ([0, 1, 2], [3, 4])
    assert b"secret" not in (tmp_path / "blobs" / job.spec.dataset.sha256).read_bytes()


def test_an_upload_leads_to_no_file_outside_itself(model, tmp_path):
    path = coco(tmp_path / "t/boxes.json", tmp_path / "t")
    table = tmp_path / "t/val.csv"
    table.write_text(f"image,label\na.png,0\n../t/a.png,0\n{tmp_path}/t/a.png,0\n")
    for file in (table, path):
        job = request(model, file)
        with zipfile.ZipFile(packed := tmp_path / "t/packed", "w") as archive:
            archive.write(file, file.name)
        for blob, word in ((file, "came alone"), (packed, "in the zip")):
            with pytest.raises(InputError, match=word):
                read(job, lambda _, blob=blob: blob)


def test_shards_are_read_inside_a_zip(tmp_path):
    model = taking(tmp_path, "float[n,1] x")
    (tmp_path / "val").mkdir()
    for shard in range(2):
        pq.write_table(pa.table({"x": [shard, 5], "label": [1, shard]}), tmp_path / f"val/part-{shard}.parquet")
    assert assert_same_on_a_worker(request(model, tmp_path / "val"), tmp_path).labels == [1, 0, 1, 1]
    assert fed(model, shutil.make_archive(tmp_path / "val", "zip", tmp_path, "val")).labels == [1, 0, 1, 1]


def test_a_preprocessor_may_come_with_the_data_set(model, tmp_path):
    val = picture(tmp_path / "val/a/a.png", 10).parents[1]
    (val / "preprocessor_config.json").write_text('{"size": 8, "rescale_factor": 0.5}')
    assert assert_same_on_a_worker(request(model, val), tmp_path).rows()[0].max() == 5
    got = fed(model, shutil.make_archive(val, "zip", tmp_path, "val"))
    assert (got.rows()[0].max(), got.dataset.warnings) == (5, [])


def test_job_files_and_addresses(model, tmp_path, web):
    web.pages["/net/onnx/m.onnx"] = model.read_bytes()
    web.pages["/net/preprocessor_config.json"] = b'{"size": 8, "rescale_factor": 0.5}'
    web.pages["/d.npz"] = digits.npz(tmp_path / "d.npz", 3).read_bytes()
    picture(tmp_path / "val/dog/a.png", 10)
    (tmp_path / "c.txt").write_text("cat\ndog\n")
    (tmp_path / "job.yaml").write_text(
        f"target: onnx:cpu\nmodels:\n- model: {web.url}/net/onnx/m.onnx\n  dataset: val\n  classes: c.txt\n"
        f"- model: {digits.model(tmp_path / 'digits.onnx')}\n  dataset: {web.url}/d.npz\n  limit: 2\n"
    )
    folders, arrays = map(read, read_job_file(tmp_path / "job.yaml", {}))
    assert (folders.labels, folders.rows()[0].max(), len(arrays.items)) == ([1], 5, 2)


def test_a_data_set_and_a_tokenizer_on_the_hub(tmp_path, monkeypatch):
    def download(repository, filename, repo_type, revision):
        return {("dataset", "us/films", "v1", "test/a.csv"): table, ("model", "us/net", None, "tokenizer.json"): model}[
            repo_type, repository, revision, filename
        ]

    model, table = taking(tmp_path, "float[n,1] x"), tmp_path / "blob"
    table.write_text("x,label\n1,2\n")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    job = request(model, "hf://datasets/us/films@v1/test/a.csv", tokenizer="hf://us/net")
    assert (read(job).labels, job.spec.tokenizer.filename) == ([2], "tokenizer.json")


def test_the_api_measures_before_it_unpacks(tmp_path):
    def plan(declared, path, **flags):
        job = request(taking(tmp_path, f"{declared} x"), path, **flags)
        return bounded_plan(job.spec, job.locate, Settings(max_tensor_elements=20_000))

    def zipped(name, pixels):
        folder = picture(tmp_path / name / "a.png", pixels).parent
        return shutil.make_archive(folder, "zip", folder)

    small = zipped("small", pattern(8, 8))
    assert plan("float[n,3,8,8]", small).dataset.size == 1
    np.savez_compressed(tmp_path / "wide.npz", x=np.zeros((2, 10**6), np.uint8))
    np.savez(tmp_path / "long.npz", x=np.zeros((30_000, 1), np.uint8))
    np.savez(tmp_path / "batch.npz", x=np.zeros((100, 1000), np.uint8))
    pq.write_table(pa.table({"x": [np.zeros(10**5, np.uint8)]}), tmp_path / "runs.parquet")
    (tmp_path / "long.csv").write_text("x\n" + "0.123456789\n" * 2000)
    for declared, path, flags in (
        *(("float[n,k]", tmp_path / name, {}) for name in ("wide.npz", "long.npz", "runs.parquet", "long.csv")),
        ("float[n,k]", tmp_path / "batch.npz", {"batch": 100}),
        ("float[n,3,8,8]", zipped("bomb", np.zeros((500, 500), np.uint8)), {}),
        ("float[n,3,8,8]", zipped("thin", np.zeros((1, 4000), np.uint8)), {"image_resize": 8}),
        ("float[n,3,h,w]", small, {"image_size": "100"}),
    ):
        with pytest.raises(InputError, match="NORMCHECK_MAX_TENSOR_ELEMENTS"):
            plan(declared, path, **flags)
    model, thin = str(taking(tmp_path, "float[1,3,8,8] x")), [str(tmp_path / "thin/a.png")]
    job = JobFlags(model=model, target=["onnx:cpu"], inputs=thin, image_resize=8).request()
    with pytest.raises(InputError, match="pictures as inputs"):
        bounded_plan(job.spec, job.locate, Settings(max_tensor_elements=20_000))
    with zipfile.ZipFile(tmp_path / "bzip.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.png", b"0")
    with pytest.raises(InputError, match="deflate"):
        plan("float[n,3,8,8]", tmp_path / "bzip.zip")
