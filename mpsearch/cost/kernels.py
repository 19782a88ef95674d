"""How each backend's kernels round and accumulate."""

from dataclasses import dataclass

from mpsearch.model.sums import Product, Reduction

TF32_CAPABILITY = 8.0


@dataclass(frozen=True)
class Kernels:
    """What a backend's kernels do inside. None stands for an FP32 accumulator."""

    products_per_step: int | None = None
    """An FP16 product rounds its running sum to FP16 once for so many terms."""
    terms_per_step: int | None = None
    """The same for an FP16 reduction."""
    tf32: bool = False
    fuses_wide: bool = True
    """Whether a product with an FP32 accumulator is still one FP16 kernel, and takes in Casts behind it."""
    fuses_attention: bool = True

    def steps_of(self, total: Product | Reduction) -> int | None:
        return self.products_per_step if isinstance(total, Product) else self.terms_per_step


KERNELS = {
    # It picks accumulators by speed, and tensor cores add 16 products at once. For reductions this is an assumption.
    "tensorrt": Kernels(16, 16, tf32=True),
    "cuda": Kernels(tf32=True, fuses_wide=False, fuses_attention=False),
    "webgpu": Kernels(1, 16, fuses_wide=False, fuses_attention=False),
}
