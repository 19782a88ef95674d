"""Export published models to ONNX, each with samples to search on and unseen ones.

    python scripts/benchmark/export_models.py OUT_DIR [NAME...]

Writes OUT_DIR/NAME/{model.onnx,search/*.npz,heldout/*.npz}. Needs the packages of
requirements-export.txt, a download from huggingface.co, and espeak-ng for wav2vec2's speech.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

SENTENCES = Path(__file__).with_name("sentences.txt").read_text().splitlines()
MORE_SENTENCES = Path(__file__).with_name("more_sentences.txt").read_text().splitlines()
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
T5 = "google-t5/t5-small"
SEARCH_SAMPLES = 8
CALIBRATED_SAMPLES = 64
"""A name that ends in -64 has this many samples to search on, and half as many unseen ones."""
Samples = list[dict[str, np.ndarray]]


class FirstOutputs(torch.nn.Module):
    """Gives a model positional inputs and plain outputs, as the exporter wants them."""

    def __init__(self, model: torch.nn.Module, names: list[str], count: int, **fixed: object) -> None:
        super().__init__()
        self.model, self.names, self.count, self.fixed = model, names, count, fixed

    def forward(self, *inputs: torch.Tensor) -> tuple:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[: self.count]


def export(
    model: torch.nn.Module, samples: Samples, axes: dict, path: Path, outputs: tuple = ("output",), **fixed: object
) -> None:
    names = list(samples[0])
    torch.onnx.export(
        FirstOutputs(model, names, len(outputs), **fixed).eval(),
        tuple(torch.from_numpy(value) for value in samples[0].values()),
        path,
        input_names=names,
        output_names=list(outputs),
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def tokenize(repository: str, length: int | None = None, sentences: list[str] = SENTENCES) -> Samples:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    padding = {"padding": "max_length", "max_length": length, "truncation": True} if length else {}
    return [dict(tokenizer(sentence, return_tensors="np", **padding)) for sentence in sentences]


TEXT_AXES = {name: {0: "batch", 1: "tokens"} for name in ("input_ids", "attention_mask")}


def t5_encoder(path: Path, repository: str = T5, sentences: list[str] = SENTENCES) -> Samples:
    samples = tokenize(repository, sentences=sentences)
    model = transformers.T5EncoderModel.from_pretrained(repository, attn_implementation="eager")
    export(model, samples, TEXT_AXES, path)
    return samples


def flan_t5(path: Path) -> Samples:
    """Encoder and decoder in one graph; the decoder is fed the model's own greedy answer."""
    repository = "google/flan-t5-small"
    samples = tokenize(repository)
    model = transformers.T5ForConditionalGeneration.from_pretrained(repository, attn_implementation="eager")
    for sample in samples:
        prompt = {name: torch.from_numpy(value) for name, value in sample.items()}
        sample["decoder_input_ids"] = model.generate(**prompt, max_new_tokens=15, do_sample=False).numpy()
    export(model, samples, TEXT_AXES | {"decoder_input_ids": {0: "batch", 1: "answer"}}, path, use_cache=False)
    return samples


def minilm(path: Path, sentences: list[str] = SENTENCES) -> Samples:
    """The published ONNX file, with padded sentences so that its mask is at work."""
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return tokenize(MINILM, 48, sentences)


def resnet(path: Path, count: int = 2 * SEARCH_SAMPLES) -> Samples:
    """Seeded crops of the photographs that scikit-image ships.

    With 16 samples, no photograph is in both sets. With more, both come from all four, as calibration requires.
    """
    from skimage import data, transform

    photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    rng = np.random.default_rng(0)
    samples = []
    for index in range(count):
        photo = photos[2 * (index // SEARCH_SAMPLES % 2) + index % 2]
        side = int(min(photo.shape[:2]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(0, extent - side + 1) for extent in photo.shape[:2])
        crop = transform.resize(photo[top : top + side, left : left + side], (224, 224))
        pixels = (crop - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        samples.append({"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32)})
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    export(model, samples, {"pixel_values": {0: "batch"}}, path)
    return samples


def speak(sentence: str, seconds: float = 3, rate: int = 16000) -> np.ndarray:
    from scipy import signal

    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "speech.wav")
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", recording, sentence], check=True)
        with wave.open(str(recording)) as file:
            sound = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(float)
            sound = signal.resample_poly(sound, rate, file.getframerate())[: int(seconds * rate)]
    return ((sound - sound.mean()) / sound.std())[None].astype(np.float32)


def wav2vec2(path: Path) -> Samples:
    samples = [{"input_values": speak(sentence)} for sentence in SENTENCES]
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h", attn_implementation="eager")
    export(model, samples, {"input_values": {0: "batch", 1: "time"}}, path)
    return samples


class DecoderStep(torch.nn.Module):
    """Gives a language model its cache as plain tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> tuple:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        # As a 4D mask, since the library's own way from a 2D one fixes the cache's length when it is traced.
        visible = (mask[:, None, None, :] == 1) & (
            mask.new_ones(mask.shape).cumsum(1)[:, None, None, :]
            <= (mask.shape[1] - ids.shape[1] + ids.new_ones(ids.shape).cumsum(1))[:, None, :, None]
        )
        bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        logits = self.model(ids, past_key_values=cache, attention_mask=bias, position_ids=positions, use_cache=True)[0]
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def decoder(path: Path, repository: str) -> Samples:
    """One graph for prefill and decoding. Every fourth sample is a prefill, and the others decode a last token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, attn_implementation="eager", dtype="float32")
    step, config = DecoderStep(model).eval(), model.config
    heads, width = (
        getattr(config, "num_key_value_heads", config.num_attention_heads),
        config.hidden_size // config.num_attention_heads,
    )
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    names = ["input_ids", "attention_mask", "position_ids", *(f"past.{part}" for part in parts)]
    samples = []
    for index, sample in enumerate(tokenize(repository)):
        ids = torch.from_numpy(sample["input_ids"])
        mask, positions = torch.ones_like(ids), torch.arange(ids.shape[1])[None]
        inputs = [ids, mask, positions, *[torch.zeros(1, heads, 0, width)] * len(parts)]
        if index % 4:
            with torch.no_grad():
                inputs = [ids[:, -1:], mask, positions[:, -1:], *(part[:, :, :-1] for part in step(*inputs)[1:])]
        samples.append({name: value.numpy() for name, value in zip(names, inputs, strict=True)})
    axes = {name: {0: "batch", 1: "new"} for name in ("input_ids", "position_ids", "logits")}
    axes |= {"attention_mask": {0: "batch", 1: "past + new"}}
    for side, length in (("past", "past"), ("present", "past + new")):
        axes |= {f"{side}.{part}": {0: "batch", 2: length} for part in parts}
    example = samples[1] | {name: samples[0][name][:, :2] for name in ("input_ids", "position_ids")}
    example["attention_mask"] = np.ones((1, example["past.0.key"].shape[2] + 2), np.int64)
    torch.onnx.export(
        step,
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=names,
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    return samples


def reviews(count: int) -> list[tuple[str, int]]:
    """Returns made-up reviews. Each is labelled by its last clause, which many contradict or negate a word in."""
    subjects = (
        "the plot",
        "the cast",
        "the ending",
        "the score",
        "the script",
        "the pacing",
        "this sequel",
        "the humour",
    )
    words = (
        ("dull", "clumsy", "thin", "tiring", "forgettable", "flat"),
        ("moving", "sharp", "fresh", "warm", "bold", "neat"),
    )
    rng, found = np.random.default_rng(0), []

    def clause(label: int) -> str:
        if rng.random() < 0.3:
            subject, negation = rng.choice(subjects), rng.choice(["never", "hardly", "far from"])
            return f"{subject} is {negation} {rng.choice(words[1 - label])}"
        return f"{rng.choice(subjects)} is {rng.choice(['', 'rather ', 'mostly ', 'oddly '])}{rng.choice(words[label])}"

    for label in rng.integers(0, 2, count).tolist():
        found.append((f"{clause(1 - label)}, but {clause(label)}" if rng.random() < 0.6 else clause(label), label))
    return found


def sst2(path: Path, batch: int = 75) -> Samples:
    """A classifier that was trained on SST-2. Each sample is a batch of reviews, with their labels."""
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer, samples = transformers.AutoTokenizer.from_pretrained(repository), []
    texts, labels = zip(*reviews(2 * SEARCH_SAMPLES * batch), strict=True)
    for start in range(0, len(texts), batch):
        encoded = tokenizer(list(texts[start : start + batch]), padding=True, return_tensors="np")
        samples.append({name: encoded[name] for name in TEXT_AXES})
    model = transformers.DistilBertForSequenceClassification.from_pretrained(repository, attn_implementation="eager")
    export(model, samples, TEXT_AXES | {"output": {0: "batch"}}, path)
    return [sample | {"label": np.array(labels[n * batch : (n + 1) * batch])} for n, sample in enumerate(samples)]


def further_sentences(count: int = 200) -> list[str]:
    """Returns so many made-up reviews, and as many sentences of the software licences that Debian ships."""
    text = " ".join(path.read_text() for path in sorted(Path("/usr/share/common-licenses").iterdir()))
    sentences = dict.fromkeys(" ".join(item.split()) for item in re.split(r"(?<=[.;])\s", text))
    return [review for review, _ in reviews(count)] + [item for item in sentences if 30 < len(item) < 150][:count]


MODELS: dict[str, Callable[[Path], Samples]] = {
    "resnet-50": resnet,
    "minilm": minilm,
    "t5-small-encoder": t5_encoder,
    "flan-t5-small": flan_t5,
    "flan-t5-base-encoder": lambda path: t5_encoder(path, "google/flan-t5-base"),
    "wav2vec2-base": wav2vec2,
    "distilgpt2": lambda path: decoder(path, "distilbert/distilgpt2"),
    "smollm2": lambda path: decoder(path, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "sst2": sst2,
    "resnet-50-64": lambda path: resnet(path, CALIBRATED_SAMPLES * 3 // 2),
    "minilm-64": lambda path: minilm(path, SENTENCES + MORE_SENTENCES),
    "t5-small-encoder-64": lambda path: t5_encoder(path, sentences=SENTENCES + MORE_SENTENCES),
}
FURTHER = {"minilm-64": (MINILM, 48), "t5-small-encoder-64": (T5, None)}
"""The tokenizer and the padded length of each model that also gets the further sentences."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all of " + ", ".join(MODELS))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error("unknown model: " + ", ".join(sorted(unknown)))
    for name in arguments.names or MODELS:
        folder = arguments.out_dir / name
        for split in ("search", "heldout"):
            (folder / split).mkdir(parents=True, exist_ok=True)
        searched = CALIBRATED_SAMPLES if name.endswith("-64") else SEARCH_SAMPLES
        for index, sample in enumerate(MODELS[name](folder / "model.onnx")):
            split = "search" if index < searched else "heldout"
            np.savez(folder / split / f"{index % searched}.npz", **sample)
        if name in FURTHER:
            (folder / "further").mkdir(exist_ok=True)
            for index, sample in enumerate(tokenize(*FURTHER[name], further_sentences())):
                np.savez(folder / "further" / f"{index:03}.npz", **sample)
        print(f"exported {folder}")


if __name__ == "__main__":
    main()
