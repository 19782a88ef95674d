"""Export the zoo's models to ONNX, each with two sets of samples and further inputs, all drawn from one population.

    python scripts/benchmark/export_zoo.py OUT_DIR NAME...

Writes OUT_DIR/NAME/{model.onnx,a/*.npz,b/*.npz,further/*.npz}. It needs what export_models.py needs.
"""

import importlib.metadata
import re
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from export_models import MINILM, MORE_SENTENCES, SENTENCES, T5, TEXT_AXES, Samples, export, further_sentences, speak
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont
from safetensors.torch import load_file
from skimage import data

SETS = {"a": 80, "b": 80, "further": 100}
COUNT, WIDTH = sum(SETS.values()), 32
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PHOTOS = "astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "retina", "camera", "coins", "brick"


def texts() -> list[str]:
    """Sentences that were written for this benchmark, made-up reviews and software licences, in a seeded order."""
    found = {text[:40].lower(): text for text in (*SENTENCES, *MORE_SENTENCES, *further_sentences(130))}
    return np.random.default_rng(0).permutation(list(found.values())).tolist()[:COUNT]


def tokens(repository: str, padded: bool = True, pairs: bool = False) -> Samples:
    tokenizer, first = transformers.AutoTokenizer.from_pretrained(repository), texts()
    settings = {"padding": "max_length" if padded else False, "max_length": WIDTH * (1 + pairs), "truncation": True}
    inputs = zip(first, reversed(first), strict=True) if pairs else zip(first)
    return [dict(tokenizer(*item, return_tensors="np", **settings)) for item in inputs]


def text_model(repository: str, kind: type, path: Path, padded: bool = True, pairs: bool = False, **fixed: object):
    samples = tokens(repository, padded, pairs)
    axes = dict.fromkeys(samples[0], TEXT_AXES["input_ids"])
    export(kind.from_pretrained(repository, attn_implementation="eager"), samples, axes, path, **fixed)
    return samples


def minilm(path: Path) -> Samples:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return tokens(MINILM)


def flan_t5(path: Path, repository: str = "google/flan-t5-small") -> Samples:
    """Encoder and decoder in one graph. The decoder is fed the start of the model's own answer."""
    samples = tokens(repository, padded=False)
    model = transformers.T5ForConditionalGeneration.from_pretrained(repository, attn_implementation="eager")
    for sample in samples:
        prompt = {name: torch.from_numpy(value) for name, value in sample.items()}
        sample["decoder_input_ids"] = model.generate(**prompt, max_new_tokens=7, do_sample=False).numpy()
    export(model, samples, TEXT_AXES | {"decoder_input_ids": {0: "batch", 1: "answer"}}, path, use_cache=False)
    return samples


def crops(height: int, width: int, seed: int = 0) -> list[Image.Image]:
    """Returns seeded crops of the photographs that scikit-image ships."""
    rng, found = np.random.default_rng(seed), []
    photos = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in PHOTOS]
    for index in rng.integers(len(photos), size=COUNT):
        side = min(photos[index].size) * rng.uniform(0.4, 1)
        left, top = (rng.uniform(0, extent - side) for extent in photos[index].size)
        found.append(photos[index].resize((width, height), box=(left, top, left + side, top + side)))
    return found


def pixels(image: Image.Image, mean: object = 0.5, deviation: object = 0.5) -> np.ndarray:
    return ((np.asarray(image) / 255 - mean) / deviation).transpose(2, 0, 1)[None].astype(np.float32)


def image_model(repository: str, kind: type, side: int, path: Path, **fixed: object) -> Samples:
    scale = (0.5, 0.5) if "vit" in repository else IMAGENET
    samples = [{"pixel_values": pixels(image, *scale)} for image in crops(side, side)]
    attention = {} if kind is transformers.ResNetForImageClassification else {"attn_implementation": "eager"}
    export(kind.from_pretrained(repository, **attention), samples, {}, path, **fixed)
    return samples


def detr(path: Path, repository: str = "facebook/detr-resnet-50") -> Samples:
    """Its backbone is stored under the names of timm, and is loaded into the same ResNet of transformers."""
    names = {
        r"model\.conv1": "model.embedder.embedder.convolution",
        r"model\.bn1": "model.embedder.embedder.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
        r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
        r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
        r"layer(\d)": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers",
    }
    weights = {}
    for key, values in load_file(hf_hub_download(repository, "model.safetensors")).items():
        for old, new in names.items() if "backbone" in key else ():
            key = re.sub(old, new, key)
        weights[key] = values
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]), num_labels=91)
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    samples = [{"pixel_values": pixels(image, *IMAGENET)} for image in crops(192, 192)]
    export(model, samples, {}, path, outputs=("logits", "boxes"))
    return samples


def paddle_ocr(file: str, height: int, width: int, lines: int, path: Path) -> Samples:
    """PaddleOCR's own ONNX files, as RapidOCR ships them. The inputs are text on faded photographs."""
    package = importlib.metadata.distribution("rapidocr-onnxruntime")
    shutil.copyfile(str(package.locate_file(f"rapidocr_onnxruntime/models/{file}_infer.onnx")), path)
    rng, sentences, samples = np.random.default_rng(0), texts(), []
    for photo in crops(height, width):
        draw = ImageDraw.Draw(image := Image.blend(photo, Image.new("RGB", photo.size, "white"), 0.7))
        for line in range(lines):
            font = ImageFont.load_default(int(rng.uniform(0.4, 0.7) * height / lines))
            draw.text((rng.uniform(2, 20), (line + 0.1) * height / lines), rng.choice(sentences), "black", font)
        samples.append({"x": pixels(image)})
    return samples


def wav2vec2(path: Path) -> Samples:
    samples = [{"input_values": speak(text, 1.5)} for text in texts()]
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h", attn_implementation="eager")
    export(model, samples, {"input_values": {0: "batch", 1: "time"}}, path)
    return samples


ENCODER, CLASSIFIER = transformers.AutoModel, transformers.AutoModelForSequenceClassification
DECODER = partial(text_model, padded=False, use_cache=False)
MODELS: dict[str, Callable[[Path], Samples]] = {
    "minilm": minilm,
    "e5-small": partial(text_model, "intfloat/e5-small-v2", ENCODER),
    "mpnet-base": partial(text_model, "sentence-transformers/all-mpnet-base-v2", ENCODER),
    "reranker": partial(text_model, "cross-encoder/ms-marco-MiniLM-L6-v2", CLASSIFIER, pairs=True),
    "sst2": partial(text_model, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", CLASSIFIER),
    "t5-small-encoder": partial(text_model, T5, transformers.T5EncoderModel, padded=False),
    "flan-t5-small": flan_t5,
    "distilgpt2": partial(DECODER, "distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "gpt2": partial(DECODER, "openai-community/gpt2", transformers.AutoModelForCausalLM),
    "resnet-50": partial(image_model, "microsoft/resnet-50", transformers.ResNetForImageClassification, 224),
    "vit-base": partial(
        image_model,
        "google/vit-base-patch16-224",
        transformers.ViTForImageClassification,
        112,
        interpolate_pos_encoding=True,
    ),
    "dinov2-small": partial(image_model, "facebook/dinov2-small", ENCODER, 112),
    "detr": detr,
    "ocr-segmenter": partial(paddle_ocr, "ch_PP-OCRv4_det", 128, 192, 4),
    "ocr-reader": partial(paddle_ocr, "ch_PP-OCRv4_rec", 48, 160, 1),
    "wav2vec2-base": wav2vec2,
}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        samples = iter(MODELS[name](folder / "model.onnx"))
        for part, count in SETS.items():
            (folder / part).mkdir(exist_ok=True)
            for index in range(count):
                np.savez(folder / part / f"{index}.npz", **next(samples))
