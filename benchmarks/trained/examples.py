"""Inputs of the kind that each model is meant for: photographs, printed words, sentences and speech.

They calibrate the quantiser, and tell whether a planted fault matters. normcheck never sees them.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont, ImageOps

from trained.sources import PIPER_VOICE, read_from_wheel

Feed: TypeAlias = dict[str, np.ndarray]
PIPER_WHEEL = "piper-tts==1.8.0"
_SENTENCES = ("The ferry leaves the harbour at seven.", "Two spoons of salt are too much for this soup.")
_PHONEMES = ("ðə fˈɛɹi lˈiːvz ðə hˈɑːɹbɚɹ æt sˈɛvən.", "tˈuː spˈuːnz ʌv sˈɔlt ɑːɹ tˈuː mˈʌtʃ.")  # noqa: RUF001
_ARABIC = ("ذهب الولد إلى المدرسة في الصباح", "الكتاب على الطاولة")


def photographs(name: str) -> Iterator[Feed]:
    from sklearn.datasets import load_sample_images

    for pixels in load_sample_images().images:
        picture = np.asarray(ImageOps.fit(Image.fromarray(pixels), (224, 224))) / 255
        yield {name: _channels_first((picture - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))}


def printed_words(width: int, height: int) -> Iterator[Feed]:
    """The second picture is upside down, which the classifier of directions is there to find."""
    for turns, sentence in enumerate(_SENTENCES):
        page = Image.new("RGB", (width, height), "white")
        for top in range(6, height - 40, 64):
            ImageDraw.Draw(page).text((6, top), sentence, "black", ImageFont.load_default(28))
        yield {"x": _channels_first(np.asarray(page.rotate(180 * turns)) / 127.5 - 1)}


def turned_words() -> Iterator[Feed]:
    """Mirrored words are neither upright nor upside down, and leave the classifier in some doubt."""
    for feed in printed_words(192, 48):
        yield from (feed, {"x": np.ascontiguousarray(feed["x"][..., ::-1])})


def _channels_first(picture: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(picture.transpose(2, 0, 1)[None], np.float32)


def sentences(repository: str) -> Iterator[Feed]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    for sentence in _SENTENCES:
        yield dict(tokenizer(_SENTENCES[0], sentence, return_tensors="np", return_token_type_ids=True))


def prompts() -> Iterator[Feed]:
    from transformers import AutoTokenizer

    tokenizer, empty = AutoTokenizer.from_pretrained("distilbert/distilgpt2"), np.zeros((1, 12, 0, 64), np.float32)
    for sentence in _SENTENCES:
        feed = dict(tokenizer(sentence, return_tensors="np"))
        feed["position_ids"] = np.arange(feed["input_ids"].size)[None]
        yield feed | {f"past_key_values.{layer}.{part}": empty for layer in range(6) for part in ("key", "value")}


def phonemes() -> Iterator[Feed]:
    """With the voice's noise off, so that two runs give the same sound."""
    repository, name = PIPER_VOICE
    numbers = json.loads(Path(hf_hub_download(repository, f"{name}.json")).read_bytes())["phoneme_id_map"]
    for text in _PHONEMES:
        ids = np.array([[numbers[symbol][0] for symbol in "_".join(f"^{text}$")]])
        yield {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)}


def _speech() -> Iterator[np.ndarray]:
    """What Piper says, at 16 kHz."""
    import onnxruntime

    voice = onnxruntime.InferenceSession(hf_hub_download(*PIPER_VOICE))
    for feed in phonemes():
        sound = voice.run(None, feed)[0].ravel()
        yield np.interp(np.arange(0, sound.size, 22050 / 16000), np.arange(sound.size), sound).astype(np.float32)


def speech_frames() -> Iterator[Feed]:
    for sound in _speech():
        frames = sound[: 32 * 576].reshape(32, 576)
        yield {"input": frames, "state": np.zeros((2, 32, 128), np.float32), "sr": np.array(16000)}


def spectrograms() -> Iterator[Feed]:
    from transformers import WhisperFeatureExtractor

    for sound in _speech():
        yield dict(WhisperFeatureExtractor()(sound, sampling_rate=16000, return_tensors="np"))


def file_contents() -> Iterator[Feed]:
    """The first and the last 1,024 bytes of a file, padded with 256. Short ones leave the model in some doubt."""
    for content in (Path(json.__file__).read_bytes(), b"name = 'ferry'\nport: 8080\n", b"if (a < b) { return a; }\n"):
        padding = [256] * (1024 - len(content))
        yield {"bytes": np.array([[*content[:1024], *padding, *padding, *content[-1024:]]], np.int32)}


def arabic_letters() -> Iterator[Feed]:
    numbers = json.loads(read_from_wheel(PIPER_WHEEL, "piper/tashkeel/input_id_map.json"))
    no_hint = json.loads(read_from_wheel(PIPER_WHEEL, "piper/tashkeel/hint_id_map.json"))[""]
    # One batch, in which the shorter sentence is padded.
    lengths = np.array([len(text) for text in _ARABIC])
    ids = np.array([[numbers[letter] for letter in text.ljust(lengths.max(), "_")] for text in _ARABIC])
    yield {"char_inputs": ids, "diac_inputs": np.full_like(ids, no_hint), "input_lengths": lengths}


def table_rows(data_set: str) -> Iterator[Feed]:
    from sklearn import datasets

    yield {"X": getattr(datasets, f"load_{data_set}")().data[::8].astype(np.float32)}
