#!/usr/bin/env python3
"""Checks that ebbtide's GPT-2 and ResNet-18 compute what those of transformers and torchvision do.

Both sides run the published weights of distilbert/distilgpt2 and timm/resnet18.a1_in1k, in f32 with TF32 off. It prints
each figure beside its limit, and exits with 1 if any misses. It needs torch, torchvision and transformers.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from parity.driver import ROOT, Driver, add_driver_arguments, write_arrays
from parity.figures import Arrays, Figure, distance, largest_gap, print_table, worst
from safetensors.torch import load_file
from torch import Tensor

GPT2, RESNET = "distilbert/distilgpt2", "timm/resnet18.a1_in1k"
GPT2_FILES = ("config.json", "model.safetensors")
FIXTURE = ROOT / "tests/nn/fixtures/gpt2"
LIMIT = 1e-3
BATCH, LENGTH = 2, 200


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_driver_arguments(parser)
    parser.add_argument("--random", action="store_true", help="use seeded random weights, and no network")
    parser.add_argument("--write-fixture", action="store_true", help="only renew the tiny GPT-2 of tests/nn")
    return parser.parse_args()


def fetch_published(folder: Path) -> Tensor:
    """Puts both models in the folder, and gives tokens of real text."""
    (folder / "gpt2").mkdir()
    for name in GPT2_FILES:
        shutil.copy(hf_hub_download(GPT2, name), folder / "gpt2" / name)
    shutil.copy(hf_hub_download(RESNET, "model.safetensors"), folder / "resnet18.safetensors")
    words = " ".join((ROOT / "LICENSE-APACHE").read_text().split()[: BATCH * LENGTH])
    tokens = transformers.AutoTokenizer.from_pretrained(GPT2)(words).input_ids
    return torch.tensor(tokens[: BATCH * LENGTH]).view(BATCH, LENGTH)


def save_random_gpt2(config: transformers.GPT2Config, folder: Path) -> None:
    model = transformers.GPT2LMHeadModel(config)
    # Biases of 0 and gains of 1 would hide a mix-up.
    for vector in (param for param in model.parameters() if param.dim() == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    model.save_pretrained(folder)


def make_random(folder: Path) -> Tensor:
    """Like `fetch_published`, with the same architectures."""
    config = transformers.GPT2Config(n_layer=6, initializer_range=0.05)
    save_random_gpt2(config, folder / "gpt2")
    resnet = torchvision.models.resnet18()
    with torch.no_grad():
        for _ in range(10):  # These passes move the running statistics.
            resnet(torch.randn(4, 3, 64, 64))
    write_arrays(resnet.state_dict(), folder / "resnet18.safetensors")
    return torch.randint(config.vocab_size, (BATCH, LENGTH))


def with_targets(tokens: Tensor) -> Arrays:
    return {"tokens": tokens, "targets": torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-1)}


def run_gpt2(folder: Path, tokens: Tensor) -> Arrays:
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).to(tokens.device).eval()
    with torch.no_grad():
        output = model(tokens, labels=tokens)
    results = {"gpt2.logits": output.logits, "gpt2.loss": output.loss}
    # The gradients are taken in f64: on the published weights, PyTorch's own in f32 are off by more than the limit.
    logits = model.double()(tokens).logits
    torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).backward()
    for name, param in model.transformer.named_parameters():
        is_linear_weight = name.startswith("h.") and param.dim() == 2
        results[f"gpt2.gradient.{name}"] = (param.grad.T if is_linear_weight else param.grad).float()
    return results


@torch.no_grad()
def run_resnet(weights: Path, images: Tensor, labels: Tensor) -> Arrays:
    model = torchvision.models.resnet18().to(images.device).eval()
    model.load_state_dict(load_file(weights))
    logits = model(images)
    return {"resnet18.logits": logits, "resnet18.loss": torch.nn.functional.cross_entropy(logits, labels)}


def compare(args: argparse.Namespace, folder: Path) -> list[Figure]:
    given = with_targets(make_random(folder) if args.random else fetch_published(folder))
    given |= {"images": torch.randn(4, 3, 224, 224), "labels": torch.randint(1000, (4,))}
    driver = Driver(args, folder)
    driver.write("given", given)
    driver.run("published")
    ours = driver.read("results")
    tokens, images, labels = (given[name].to(args.device) for name in ("tokens", "images", "labels"))
    theirs = run_gpt2(folder / "gpt2", tokens) | run_resnet(folder / "resnet18.safetensors", images, labels)

    def gap(name: str) -> Figure:
        note = f"of values up to {theirs[name].abs().max():.4g}"
        return Figure(f"{name}: largest difference", largest_gap(ours[name], theirs[name]), LIMIT, note)

    gradients = {name: distance(ours[name], value) for name, value in theirs.items() if ".gradient." in name}
    figures = [gap(name) for name in theirs if name not in gradients]
    return [*figures, worst("gpt2.gradients against f64: relative norm", gradients, LIMIT)]


def write_fixture(folder: Path) -> None:
    sizes = {"vocab_size": 67, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    save_random_gpt2(transformers.GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0), folder)
    tokens = torch.randint(sizes["vocab_size"], (3, 13))
    FIXTURE.mkdir(exist_ok=True)
    for name in GPT2_FILES:
        shutil.copyfile(folder / name, FIXTURE / name)
    write_arrays(with_targets(tokens) | run_gpt2(folder, tokens), FIXTURE / "results.safetensors")
    print(f"wrote {FIXTURE.relative_to(ROOT)}")


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if args.write_fixture:
            return write_fixture(Path(folder))
        device = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
        weights = "random" if args.random else "published"
        print(f"torch {torch.__version__}, transformers {transformers.__version__} on {device}, {weights} weights")
        figures = compare(args, Path(folder))
    print_table(figures)
    sys.exit(0 if all(figure.holds for figure in figures) else 1)


if __name__ == "__main__":
    main()
