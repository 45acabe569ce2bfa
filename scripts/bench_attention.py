"""PyTorch's side of `cargo bench --bench attention_bias`, under each fused back end that takes a bias."""

import itertools
import statistics
import time

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

BATCH, HEADS, TOKENS = 2, 12, 8192
WARM_UP_STEPS, STEPS = 3, 11


def random(*shape: int, is_learned: bool = True) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=is_learned)


def measure(width: int, is_learned: bool) -> str:
    q, k, v = (random(BATCH, HEADS, TOKENS, width) for _ in range(3))
    bias = random(1, HEADS, TOKENS, TOKENS, is_learned=is_learned)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(WARM_UP_STEPS + STEPS):
        start = time.perf_counter()
        total = functional.scaled_dot_product_attention(q, k, v, bias).sum()
        torch.autograd.grad(total, [q, k, v, bias] if is_learned else [q, k, v])
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    median, peak = statistics.median(seconds[WARM_UP_STEPS:]), torch.cuda.max_memory_reserved()
    return f"{median * 1e3:.2f} ms, {peak / 2**30:.2f} GiB"


def main() -> None:
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    for width, is_learned, backend in itertools.product([64, 128], [False, True], backends):
        try:
            with sdpa_kernel(backend):
                result = measure(width, is_learned)
        except RuntimeError:
            result = "refused"
        print(f"heads of {width}, a {'learned' if is_learned else 'fixed'} bias, {backend.name}: {result}")


if __name__ == "__main__":
    main()
