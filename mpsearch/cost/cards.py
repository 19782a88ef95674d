"""Peak figures of NVIDIA cards, as their datasheets and architecture papers give them: dense, at boost clock."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from mpsearch.records.errors import InputError
from mpsearch.records.formats import BF16, FP16, FP32, Precision


@dataclass(frozen=True)
class Card:
    """A device profile: the card's peak rates, and how much of them good kernels are assumed to reach."""

    name: str
    tflops: Mapping[Precision, float]
    """The rate of each format that it has. A narrow one's is on tensor cores with FP32 accumulation, if it has them."""
    tf32_tflops: float | None
    gigabytes_per_second: float
    arithmetic_efficiency: float = 0.6
    memory_efficiency: float = 0.8
    launch_seconds: float = 2e-6
    """The time that each kernel adds, inside a CUDA graph."""


CARDS = (
    Card("T4", {FP32: 8.1, FP16: 65}, None, 320),
    Card("L4", {FP32: 30.3, FP16: 121, BF16: 121}, 60, 300),
    Card("L40S", {FP32: 91.6, FP16: 362, BF16: 362}, 183, 864),
    Card("A10", {FP32: 31.2, FP16: 125, BF16: 125}, 62.5, 600),
    Card("V100", {FP32: 15.7, FP16: 125}, None, 900),  # SXM2
    Card("A100", {FP32: 19.5, FP16: 312, BF16: 312}, 156, 2039),  # SXM, 80 GB
    Card("H100", {FP32: 67, FP16: 989.5, BF16: 989.5}, 494.5, 3350),  # SXM
    Card("GTX 1080 Ti", {FP32: 11.3, FP16: 0.177}, None, 484),  # FP16 runs at 1/64 of the FP32 rate
    Card("RTX 2080 Ti", {FP32: 13.4, FP16: 53.8}, None, 616),
    Card("RTX 3090", {FP32: 35.6, FP16: 71, BF16: 71}, 35.6, 936),
    Card("RTX 4090", {FP32: 82.6, FP16: 165.2, BF16: 165.2}, 82.6, 1008),
    # The 64 GB module. TF32 is taken as half of FP16, as on all Ampere.
    Card("Jetson AGX Orin", {FP32: 5.3, FP16: 42.5, BF16: 42.5}, 21.3, 204.8),
)
DEFAULT_CARD = "L4"


def find_card(name: str | None) -> Card:
    """Case, spaces, dashes and brand names do not matter."""

    def plain(text: str) -> str:
        return re.sub(r"[\W_]|nvidia|geforce|tesla|jetson|agx|[rg]tx", "", text.lower())

    for card in CARDS:
        if plain(card.name) == plain(name or DEFAULT_CARD):
            return card
    raise InputError(f"--gpu: no figures for '{name}'. Choose the nearest of {', '.join(card.name for card in CARDS)}.")
