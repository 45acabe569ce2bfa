"""PyTorch's side of `ebbtide bench --model resnet50|gpt2 --dtype bf16` and of the example `unet3d`, as one line of JSON.

The steps use autocast and a fused optimiser. Convolutions are channels-last with cuDNN's autotuner, and GPT-2 uses fused
attention. The time is the median after three steps of warm-up, and the memory is the allocator's peak after them.
With `--compile`, the model and its loss go through `torch.compile` as one function, during the warm-up.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

WARM_UP_STEPS = 3
WIDTH, HEADS, LAYERS, VOCABULARY = 768, 12, 12, 50257
VOLUME_WIDTHS = [32, 64, 128, 256, 320, 320]

Step = tuple[Callable[[], Tensor], torch.optim.Optimizer]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.spread, self.gather = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.spread(self.norm(x)).chunk(3, dim=2)
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.gather(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def gpt2(batch: int, length: int, vocabulary: int) -> Step:
    words, places = nn.Embedding(vocabulary, WIDTH), nn.Embedding(length, WIDTH)
    blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
    model = nn.ModuleList([words, places, blocks]).cuda()
    for weight in model.parameters():
        if weight.dim() == 2:
            nn.init.normal_(weight, std=0.02)
    tokens, targets = torch.randint(VOCABULARY, (2, batch, length), device="cuda")

    def loss() -> Tensor:
        hidden = blocks(words(tokens) + places.weight)
        return functional.cross_entropy(functional.linear(hidden, words.weight).flatten(0, 1), targets.flatten())

    return loss, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def resnet50(batch: int, size: int) -> Step:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    images = torch.randn(batch, 3, size, size, device="cuda", dtype=torch.bfloat16)
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4, fused=True)
    return lambda: functional.cross_entropy(model(images), labels), optimizer


def volume_block(inputs: int, outputs: int, stride: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width, step in [(inputs, stride), (outputs, 1)]:
        norm = nn.InstanceNorm3d(outputs, affine=True)
        layers += [nn.Conv3d(width, outputs, 3, step, 1), norm, nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers)


def unet3d(batch: int, side: int) -> Step:
    torch.backends.cudnn.benchmark = True
    pairs = list(itertools.pairwise(VOLUME_WIDTHS))
    encoder = nn.ModuleList([volume_block(1, VOLUME_WIDTHS[0], 1), *(volume_block(*pair, 2) for pair in pairs)])
    growers = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in reversed(pairs))
    decoder = nn.ModuleList(volume_block(2 * fine, fine, 1) for fine, _ in reversed(pairs))
    head = nn.Conv3d(VOLUME_WIDTHS[0], 3, 1)
    model = nn.ModuleList([encoder, growers, decoder, head]).cuda().to(memory_format=torch.channels_last_3d)
    volumes = torch.randn(batch, 1, side, side, side, device="cuda", dtype=torch.bfloat16)
    labels = torch.randint(3, (batch, side, side, side), device="cuda")

    def loss() -> Tensor:
        x, skips = volumes, []
        for block in encoder:
            skips.append(x := block(x))
        for grow, block, skip in zip(growers, decoder, reversed(skips[:-1]), strict=True):
            x = block(torch.cat([grow(x), skip], 1))
        return functional.cross_entropy(head(x), labels)

    return loss, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.99, fused=True)


def measure(step: Step, steps: int) -> dict[str, float]:
    loss, optimizer = step
    seconds = []
    for index in range(WARM_UP_STEPS + steps):
        if index == WARM_UP_STEPS:
            # The autotuner's trial workspaces are not the step's memory.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return {
        "step_ms": round(statistics.median(seconds[WARM_UP_STEPS:]) * 1e3, 1),
        "peak_allocated_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
        "peak_reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["resnet50", "gpt2", "unet3d"], required=True)
    parser.add_argument("--batch", type=int, help="default: 256 images, 16 texts or 2 volumes")
    parser.add_argument("--size", type=int, help="default: 224 pixels, 1024 tokens or 128 voxels")
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY, help="50304 aligns the head, which is faster")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--compile", action="store_true", help="use torch.compile, in its default mode")
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.model == "gpt2":
        loss, optimizer = gpt2(args.batch or 16, args.size or 1024, args.vocabulary)
    elif args.model == "unet3d":
        loss, optimizer = unet3d(args.batch or 2, args.size or 128)
    else:
        loss, optimizer = resnet50(args.batch or 256, args.size or 224)
    step = (torch.compile(loss) if args.compile else loss, optimizer)
    print(json.dumps({"config": vars(args), "device": torch.cuda.get_device_name(), **measure(step, args.steps)}))


if __name__ == "__main__":
    main()
