"""Peak figures of NVIDIA cards, as their datasheets and architecture papers give them: dense, at boost clock."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from mpsearch.model.sums import Product, Reduction
from mpsearch.records.errors import InputError
from mpsearch.records.formats import BF16, FP16, FP32, Precision


@dataclass(frozen=True)
class Kernels:
    """What a backend's kernels do inside. None stands for an FP32 accumulator."""

    products_per_step: int | None = None
    """An FP16 product rounds its running sum to FP16 once for so many terms."""
    terms_per_step: int | None = None
    """The same for an FP16 reduction."""
    tf32: bool = False
    fuses_wide: bool = True
    """Whether a product with an FP32 accumulator is still one FP16 kernel."""

    def steps_of(self, total: Product | Reduction) -> int | None:
        return self.products_per_step if isinstance(total, Product) else self.terms_per_step


KERNELS = {
    # It picks accumulators by speed, and tensor cores add 16 products at once. For reductions this is an assumption.
    "tensorrt": Kernels(16, 16, tf32=True),
    "cuda": Kernels(tf32=True, fuses_wide=False),
    "webgpu": Kernels(1, 16, fuses_wide=False),
}


@dataclass(frozen=True)
class Card:
    """A device profile: the card's peak rates, and how much of them good kernels are assumed to reach."""

    name: str
    capability: float
    tflops: Mapping[Precision, float]
    """The rate of each format that it has. A narrow one's is on tensor cores with FP32 accumulation, if it has them."""
    tf32_tflops: float | None
    gigabytes_per_second: float
    fp16_accumulator_gain: float = 1.0
    """How much higher the FP16 rate is with an FP16 accumulator."""
    arithmetic_efficiency: float = 0.6
    memory_efficiency: float = 0.8
    launch_seconds: float = 2e-6
    """The time that each kernel adds, inside a CUDA graph."""


CARDS = (
    Card("T4", 7.5, {FP32: 8.1, FP16: 65}, None, 320),
    Card("L4", 8.9, {FP32: 30.3, FP16: 121, BF16: 121}, 60, 300),
    Card("L40S", 8.9, {FP32: 91.6, FP16: 362, BF16: 362}, 183, 864),
    Card("A10", 8.6, {FP32: 31.2, FP16: 125, BF16: 125}, 62.5, 600),
    Card("V100", 7.0, {FP32: 15.7, FP16: 125}, None, 900),  # SXM2
    Card("A100", 8.0, {FP32: 19.5, FP16: 312, BF16: 312}, 156, 2039),  # SXM, 80 GB
    Card("H100", 9.0, {FP32: 67, FP16: 989.5, BF16: 989.5}, 494.5, 3350),  # SXM
    Card("GTX 1080 Ti", 6.1, {FP32: 11.3, FP16: 0.177}, None, 484),  # FP16 runs at 1/64 of the FP32 rate
    Card("RTX 2080 Ti", 7.5, {FP32: 13.4, FP16: 53.8}, None, 616, fp16_accumulator_gain=2),
    Card("RTX 3090", 8.6, {FP32: 35.6, FP16: 71, BF16: 71}, 35.6, 936, fp16_accumulator_gain=2),
    Card("RTX 4090", 8.9, {FP32: 82.6, FP16: 165.2, BF16: 165.2}, 82.6, 1008, fp16_accumulator_gain=2),
    # The 64 GB module. TF32 is taken as half of FP16, as on all Ampere.
    Card("Jetson AGX Orin", 8.7, {FP32: 5.3, FP16: 42.5, BF16: 42.5}, 21.3, 204.8),
)
DEFAULT_CARD = "L4"
TF32_CAPABILITY = 8.0


def find_card(name: str | None) -> Card:
    """Case, spaces, dashes and brand names do not matter."""

    def plain(text: str) -> str:
        return re.sub(r"[\W_]|nvidia|geforce|tesla|jetson|agx|[rg]tx", "", text.lower())

    for card in CARDS:
        if plain(card.name) == plain(name or DEFAULT_CARD):
            return card
    raise InputError(f"--gpu: no figures for '{name}'. Choose the nearest of {', '.join(card.name for card in CARDS)}.")


def card_in(device: str | None) -> Card | None:
    """Returns the card that a device's full name stands for, such as "NVIDIA A100-SXM4-80GB", if it is listed."""
    words = f" {re.sub('[-_]', ' ', device or '').lower()} "
    return next((card for card in CARDS if f" {card.name.lower().removeprefix('jetson agx ')} " in words), None)


def nearest_card(capability: float) -> Card:
    """Returns the first card of the newest generation that is no newer than that."""
    return min(CARDS, key=lambda card: (card.capability > capability, abs(card.capability - capability)))
