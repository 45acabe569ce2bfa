#!/usr/bin/env python3
"""Checks that ebbtide's Llama computes what transformers' does, and that shards and adapters pass both ways.

Both sides run the published weights of HuggingFaceTB/SmolLM2-135M-Instruct, in f32 with TF32 off. It prints each figure
beside its limit, and exits with 1 if any misses. It needs torch, transformers and peft.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from parity.driver import ROOT, Driver, add_driver_arguments, write_arrays
from parity.figures import Arrays, Figure, exact, largest_gap, print_table
from torch import Tensor, nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXTURE = ROOT / "tests/nn/fixtures/llama"
LIMIT = 1e-3
BATCH, LENGTH, PROMPT_LENGTH = 2, 96, 5
# As in testing/parity/src/llama.rs.
STEPS, NEW_TOKENS, LEARNING_RATE = 4, 12, 2e-4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_driver_arguments(parser)
    parser.add_argument("--write-fixture", action="store_true", help="only renew the tiny Llama of tests/nn")
    return parser.parse_args()


def open_model(folder: Path, device: str = "cpu") -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)


def inputs(tokens: Tensor) -> Arrays:
    targets = nn.functional.pad(tokens[:, 1:], (0, 1), value=-1)
    return {"tokens": tokens, "targets": targets, "prompt": tokens[0, :PROMPT_LENGTH]}


@torch.no_grad()
def run(model: nn.Module, tokens: Tensor) -> Arrays:
    written = model.generate(tokens[:1, :PROMPT_LENGTH], max_new_tokens=NEW_TOKENS, do_sample=False)
    return {"logits": model(tokens).logits, "written": written[0, PROMPT_LENGTH:]}


@torch.no_grad()
def with_random_adapter(model: nn.Module, folder: Path, std: float) -> nn.Module:
    """Its rank, scale and layers all differ from those that ebbtide trains."""
    config = peft.LoraConfig(r=4, lora_alpha=3, use_rslora=True, target_modules=["q_proj", "v_proj", "down_proj"])
    model = peft.get_peft_model(model, config)
    for name, param in model.named_parameters():
        if "lora_B" in name:
            param.normal_(std=std)
    model.save_pretrained(folder)
    return model


def train(model: nn.Module, tokens: Tensor) -> Tensor:
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], LEARNING_RATE)
    losses = []
    for _ in range(STEPS):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def compare(args: argparse.Namespace, folder: Path) -> list[Figure]:
    base = folder / "base"
    published = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    published.save_pretrained(base, max_shard_size="60MB")
    words = " ".join((ROOT / "LICENSE-APACHE").read_text().split()[: BATCH * LENGTH])
    text = transformers.AutoTokenizer.from_pretrained(MODEL)(words).input_ids
    tokens = torch.tensor(text[: BATCH * LENGTH], device=args.device).view(BATCH, LENGTH)
    theirs = run(open_model(base, args.device), tokens)
    adapted = with_random_adapter(open_model(base, args.device), folder / "adapter", std=0.05)

    driver = Driver(args, folder)
    driver.write("given", inputs(tokens))
    driver.run("llama")
    ours = driver.read("results")

    shutil.copy(base / "config.json", folder / "our_shards")
    reopened = open_model(folder / "our_shards", args.device)
    first, trained = (
        peft.PeftModel.from_pretrained(open_model(base, args.device), folder / name, is_trainable=True)
        for name in ("our_first_adapter", "our_adapter")
    )
    theirs["losses"] = train(first, tokens)
    with torch.no_grad():
        theirs["our_adapter.logits"], theirs["adapter.logits"] = trained(tokens).logits, adapted(tokens).logits
        reopened_logits = reopened(tokens).logits

    def gap(title: str, name: str) -> Figure:
        note = f"of values up to {theirs[name].abs().max():.4g}"
        return Figure(f"{title}: largest difference", largest_gap(ours[name], theirs[name]), LIMIT, note)

    def effect(title: str, name: str) -> Figure:
        return Figure(f"{title}: its effect", largest_gap(theirs[name], theirs["logits"]), 100 * LIMIT, at_least=True)

    def shards(title: str, where: Path) -> Figure:
        return Figure(title, len(list(where.glob("model-*.safetensors"))), 2, at_least=True)

    return [
        shards("transformers' shards", base),
        gap("logits from those shards", "logits"),
        exact("greedy tokens", [(ours["written"], theirs["written"])]),
        shards("our shards", folder / "our_shards"),
        exact("transformers' logits from those", [(reopened_logits, theirs["logits"])]),
        gap(f"losses of {STEPS} steps of LoRA", "losses"),
        gap("our adapter's logits in peft", "our_adapter.logits"),
        effect("our adapter", "our_adapter.logits"),
        gap("the logits of peft's adapter here", "adapter.logits"),
        effect("peft's adapter", "adapter.logits"),
    ]


def write_fixture(folder: Path) -> None:
    """It has what SmolLM2 lacks: an output layer of its own, heads that are wider than it, and Llama 3's scaling."""
    sizes = {"vocab_size": 67, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    # Of the four wavelengths, one stays, one is blended and two are stretched.
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = transformers.LlamaConfig(
        **sizes, **heads, rope_parameters=rope, max_position_embeddings=64, initializer_range=0.2, eos_token_id=None
    )
    model = transformers.LlamaForCausalLM(config)
    # Gains of 1 would hide a mix-up.
    for vector in (param for param in model.parameters() if param.dim() == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    model.save_pretrained(folder, max_shard_size="20KB")
    tokens = torch.randint(sizes["vocab_size"], (3, 13))
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    results = inputs(tokens) | run(model, tokens) | {"loss": loss.detach()}
    results |= {f"gradient.{name}": param.grad for name, param in model.named_parameters()}
    results["adapter.logits"] = with_random_adapter(model, folder, std=0.2)(tokens).logits.detach()

    shutil.rmtree(FIXTURE, ignore_errors=True)
    shutil.copytree(folder, FIXTURE, ignore=shutil.ignore_patterns("README.md", "generation_config.json"))
    write_arrays(results, FIXTURE / "results.safetensors")
    print(f"wrote {FIXTURE.relative_to(ROOT)}")


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if args.write_fixture:
            return write_fixture(Path(folder))
        device = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
        print(
            f"torch {torch.__version__}, transformers {transformers.__version__}, peft {peft.__version__} on {device}"
        )
        figures = compare(args, Path(folder))
    print_table(figures)
    sys.exit(0 if all(figure.holds for figure in figures) else 1)


if __name__ == "__main__":
    main()
