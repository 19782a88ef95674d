"""Peak figures of NVIDIA cards, as their datasheets and architecture papers give them: dense, at boost clock."""

import re
from dataclasses import dataclass

from mpsearch.records.errors import InputError


@dataclass(frozen=True)
class Card:
    name: str
    fp32_tflops: float
    tf32_tflops: float | None
    fp16_tflops: float
    """On tensor cores with FP32 accumulation, where the card has them."""
    gigabytes_per_second: float


CARDS = (
    Card("T4", 8.1, None, 65, 320),
    Card("L4", 30.3, 60, 121, 300),
    Card("L40S", 91.6, 183, 362, 864),
    Card("A10", 31.2, 62.5, 125, 600),
    Card("V100", 15.7, None, 125, 900),  # SXM2
    Card("A100", 19.5, 156, 312, 2039),  # SXM, 80 GB
    Card("H100", 67, 494.5, 989.5, 3350),  # SXM
    Card("GTX 1080 Ti", 11.3, None, 0.177, 484),  # FP16 runs at 1/64 of the FP32 rate
    Card("RTX 2080 Ti", 13.4, None, 53.8, 616),
    Card("RTX 3090", 35.6, 35.6, 71, 936),
    Card("RTX 4090", 82.6, 82.6, 165.2, 1008),
    Card("Jetson AGX Orin", 5.3, 21.3, 42.5, 204.8),  # 64 GB; TF32 is taken as half of FP16, as on all Ampere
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
