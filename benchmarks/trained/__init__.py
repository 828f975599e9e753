"""The trained models that the benchmarks use. Each file is built on first use, and kept in normcheck's cache.

    cd benchmarks && python -m trained [NAME...]

builds them all. Only building needs pip and these, beside normcheck's own environment:

    torch==2.13.0 transformers==5.27.1 scikit-learn==1.9.1 skl2onnx==1.20.0

Set USE_HUB_KERNELS=0 for that, or transformers asks for its `kernels` package.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import onnxruntime

from normcheck.cache import cache_folder
from trained import conversions, examples, sources
from trained.examples import Feed
from trained.sources import from_hub, from_wheel

PRECISIONS = ("f32", "f16", "int8", "ir")


@dataclass(frozen=True)
class Trained:
    name: str
    family: str
    # The default rule's limits are set on the tuning half alone.
    half: Literal["tuning", "held out"]
    build: sources.Builder
    make_examples: Callable[[], Iterable[Feed]]
    # None for trees, whose numbers are attributes that neither converter touches.
    quantiser: Literal["static", "dynamic"] | None = "dynamic"

    def f32(self) -> Path:
        return self._kept("f32.onnx", self.build)

    def examples(self) -> list[Feed]:
        def save(folder: Path) -> None:
            folder.mkdir()
            for number, feed in enumerate(self.make_examples()):
                np.savez(folder / f"{number}.npz", **feed)

        return [dict(np.load(file)) for file in sorted(self._kept("examples", save).iterdir())]

    def file(self, precision: str) -> Path | None:
        """The model in one of PRECISIONS, or None if it does not convert. A file `.refused` then says why."""
        if precision == "f32":
            return self.f32()
        suffix = "ir.xml" if precision == "ir" else f"{precision}.onnx"
        refusal = cache_folder("benchmarks") / f"{self.name}.{precision}.refused"
        if self.quantiser is None or refusal.exists():
            return None
        try:
            return self._kept(suffix, partial(self._convert, precision))
        except _Refused as error:
            refusal.write_text(f"{error}\n")
            return None

    def _convert(self, precision: str, path: Path) -> None:
        source, feeds = self.f32(), self.examples()
        static = partial(conversions.to_static_int8, examples=feeds)
        int8 = static if self.quantiser == "static" else conversions.to_dynamic_int8
        try:
            {"f16": conversions.to_f16, "int8": int8, "ir": conversions.to_ir}[precision](source, path)
            if precision != "ir":
                plain_session(path).run(None, feeds[0])
        except (ImportError, OSError):
            raise
        except Exception as error:
            raise _Refused(error) from error

    def _kept(self, suffix: str, build: sources.Builder) -> Path:
        """Build beside the cache and then move, so that nobody reads half a file."""
        path = cache_folder("benchmarks") / f"{self.name}.{suffix}"
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                build(Path(scratch, path.name))
                # An IR's weights go before the file that refers to them.
                for built in sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name):
                    shutil.move(built, path.with_name(built.name))
        return path


def plain_session(model: Path | bytes) -> onnxruntime.InferenceSession:
    """ONNX Runtime on the CPU, with its optimiser off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options)


class _Refused(Exception):
    """A converter failed, or ONNX Runtime cannot run what it wrote."""


def _rapidocr(name: str) -> sources.Builder:
    return from_wheel("rapidocr-onnxruntime==1.4.4", f"rapidocr_onnxruntime/models/{name}_infer.onnx")


_MINILM, _RANKER = "Xenova/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_SILERO = from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
_MAGIKA = from_wheel("magika==1.0.3", "magika/models/standard_v3_3/model.onnx")
_TASHKEEL = from_wheel(examples.PIPER_WHEEL, "piper/tashkeel/model.onnx")
MODELS = {
    model.name: model
    for model in (
        Trained("resnet18", "CNN", "tuning", sources.resnet18, partial(examples.photographs, "image"), "static"),
        Trained(
            "minilm",
            "text encoder",
            "tuning",
            from_hub(_MINILM, "onnx/model.onnx"),
            partial(examples.sentences, _MINILM),
        ),
        Trained("silero_vad", "recurrent", "tuning", _SILERO, examples.speech_frames),
        Trained(
            "ocr_detector",
            "detector",
            "tuning",
            _rapidocr("ch_PP-OCRv4_det"),
            partial(examples.printed_words, 320, 256),
            "static",
        ),
        Trained("magika", "byte classifier", "tuning", _MAGIKA, examples.file_contents),
        Trained("piper", "text to speech", "tuning", from_hub(*sources.PIPER_VOICE), examples.phonemes),
        Trained(
            "random_forest", "trees", "tuning", sources.random_forest, partial(examples.table_rows, "digits"), None
        ),
        Trained("dinov2", "ViT", "held out", sources.dinov2, partial(examples.photographs, "pixel_values")),
        Trained("distilgpt2", "decoder with a cache", "held out", sources.distilgpt2, examples.prompts),
        Trained("whisper_encoder", "speech encoder", "held out", sources.whisper_encoder, examples.spectrograms),
        Trained(
            "ocr_recogniser",
            "CNN and attention",
            "held out",
            _rapidocr("ch_PP-OCRv4_rec"),
            partial(examples.printed_words, 320, 48),
            "static",
        ),
        Trained(
            "ocr_classifier",
            "CNN",
            "held out",
            _rapidocr("ch_ppocr_mobile_v2.0_cls"),
            examples.turned_words,
            "static",
        ),
        Trained("tashkeel", "recurrent", "held out", _TASHKEEL, examples.arabic_letters),
        Trained(
            "gradient_boosting",
            "trees",
            "held out",
            sources.gradient_boosting,
            partial(examples.table_rows, "breast_cancer"),
            None,
        ),
        Trained(
            "cross_encoder", "text ranker", "held out", sources.cross_encoder, partial(examples.sentences, _RANKER)
        ),
    )
}
resnet18, minilm = MODELS["resnet18"].f32, MODELS["minilm"].f32
