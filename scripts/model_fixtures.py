#!/usr/bin/env python3
"""Writes tests/models/fixtures: the weights, a batch, the loss and the gradients of tiny models from transformers.

It needs transformers 5.27, whose parameter names the tests use, and SciPy and Pillow for DETR's loss.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.loss.loss_for_object_detection import HungarianMatcher

FOLDER = Path(__file__).parent.parent / "tests/models/fixtures"
WIDTH, HEADS, HIDDEN, VOCABULARY = 12, 2, 16, 20
ENCODER_AND_DECODER = {
    "d_model": WIDTH,
    "encoder_attention_heads": HEADS,
    "decoder_attention_heads": HEADS,
    "encoder_ffn_dim": HIDDEN,
    "decoder_ffn_dim": HIDDEN,
    "encoder_layers": 1,
}
# Whatever the weights, these gradients are zero but for rounding. A bias on the keys moves all of a query's scores
# alike, and DETR's decoder starts from zeros, so that its first attention mixes equal values.
NO_GRADIENT = re.compile(r"k_proj\.bias|^detr: .*decoder\.layers\.0\.self_attn\.(q_proj|k_proj|v_proj\.weight)")
Step = tuple[nn.Module, dict[str, Tensor], Tensor]


def randomized(model: nn.Module) -> nn.Module:
    """The model without dropout, and with weights that are large and uneven enough for every path to count."""
    for name, value in model.state_dict().items():
        if value.dim() == 1 or name.endswith("A_log"):
            value += 0.2 * torch.randn_like(value)
        else:
            value.normal_(std=value[0].numel() ** -0.5)
    model.set_attn_implementation("eager")
    return model.eval()


def within(lengths: list[int]) -> Tensor:
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def texts(lengths: list[int], padding: int) -> Tensor:
    """Tokens 0 and 1 are kept for padding and the start."""
    return torch.randint(2, VOCABULARY, (len(lengths), max(lengths))).where(within(lengths), padding)


def t5() -> Step:
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        d_kv=WIDTH // HEADS,
        d_ff=HIDDEN,
        num_layers=2,
        num_heads=HEADS,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=11,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=0,
    )
    model = randomized(transformers.T5ForConditionalGeneration(config))
    tokens, labels = texts([14, 9, 5], 0), texts([7, 13, 10], -100)
    loss = model(tokens, attention_mask=tokens != 0, labels=labels).loss
    return model, {"tokens": tokens, "labels": labels}, loss


def swin() -> Step:
    config = transformers.SwinConfig(
        image_size=24, patch_size=2, embed_dim=6, depths=[2, 2], num_heads=[2, 3], window_size=3, mlp_ratio=2
    )
    config.num_labels = 5
    model = randomized(transformers.SwinForImageClassification(config))
    images, shares = torch.randn(2, 3, 24, 24), torch.randn(2, 5).softmax(1)
    loss = F.cross_entropy(model(images).logits, shares, label_smoothing=0.1)
    return model, {"images": images, "shares": shares}, loss


def detr() -> Step:
    classes, queries = 3, 6
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[6], depths=[1], layer_type="basic", out_features=["stage1"]
    )
    config = transformers.DetrConfig(
        backbone_config=backbone, decoder_layers=2, num_queries=queries, num_labels=classes, **ENCODER_AND_DECODER
    )
    model = randomized(transformers.DetrForObjectDetection(config)).requires_grad_()
    # Small queries give nearly equal outputs, and the next attention's gradient is then mostly rounding.
    nn.init.normal_(model.model.query_position_embeddings.weight, std=2.0)
    is_image = within([20, 14])[:, :, None] & within([15, 24])[:, None, :]
    images = torch.randn(2, 3, 20, 24) * is_image[:, None]
    objects = [{"class_labels": torch.randint(classes, (n,)), "boxes": 0.1 + 0.7 * torch.rand(n, 4)} for n in (4, 2)]
    output = model(images, pixel_mask=is_image.long(), labels=objects)

    # Each query's class and box under the matching that the loss used. The last class is for no object.
    labels, boxes = torch.full((2, queries), classes), torch.zeros(2, queries, 4)
    matcher = HungarianMatcher(config.class_cost, config.bbox_cost, config.giou_cost)
    for image, (query, target) in enumerate(matcher(output, objects)):
        labels[image, query] = objects[image]["class_labels"][target]
        boxes[image, query] = objects[image]["boxes"][target]
    return model, {"images": images, "is_image": is_image, "labels": labels, "boxes": boxes}, output.loss


def whisper(window: tuple[int, int] | None = None) -> Step:
    frames = 12
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=5,
        decoder_layers=1,
        max_source_positions=frames,
        max_target_positions=10,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
        decoder_start_token_id=1,
        **ENCODER_AND_DECODER,
    )
    model = randomized(transformers.WhisperForConditionalGeneration(config))
    model.model.encoder.embed_positions.requires_grad_(False)
    if window:
        band = torch.ones(1, 1, frames, frames).triu(-window[0]).tril(window[1]).log()

        def with_band(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, kwargs | {"attention_mask": band}

        model.model.encoder.layers[0].self_attn.register_forward_pre_hook(with_band, with_kwargs=True)
    spectra, labels = torch.randn(3, 5, 2 * frames), texts([8, 3, 6], -100)
    return model, {"spectra": spectra, "labels": labels}, model(spectra, labels=labels).loss


def wav2vec2() -> Step:
    config = transformers.Wav2Vec2Config(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        intermediate_size=HIDDEN,
        conv_dim=[8, 8, 8],
        conv_kernel=[10, 3, 2],
        conv_stride=[5, 2, 2],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=3,
        mask_time_prob=0.0,
        ctc_loss_reduction="mean",
    )
    model = randomized(transformers.Wav2Vec2ForCTC(config))
    lengths, labels = [320, 203, 267], texts([6, 3, 5], -100)
    # CTC needs a blank between equal neighbours.
    labels[0, 2] = labels[0, 1]
    sound = torch.randn(3, 320) * within(lengths)
    loss = model(sound, attention_mask=within(lengths).long(), labels=labels).loss
    return model, {"sound": sound, "lengths": torch.tensor(lengths), "labels": labels}, loss


def mamba() -> Step:
    config = transformers.MambaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        state_size=4,
        num_hidden_layers=2,
        time_step_rank=2,
        time_step_min=0.05,
        time_step_max=0.5,
    )
    model = randomized(transformers.MambaForCausalLM(config))
    tokens = texts([17, 17, 17], 0)
    return model, {"tokens": tokens}, model(tokens, labels=tokens, use_cache=False).loss


def write(name: str, model: nn.Module, batch: dict[str, Tensor], loss: Tensor) -> None:
    loss.backward()
    gradients = {key: param.grad for key, param in model.named_parameters() if param.requires_grad}
    largest = max(gradient.abs().max() for gradient in gradients.values())
    for key, gradient in gradients.items():
        share = gradient.abs().max() / largest
        if NO_GRADIENT.search(f"{name}: {key}"):
            assert share < 1e-6, f"{name}: {key} has a gradient, {share:.1e} of the largest"
            gradient.zero_()
        else:
            assert share > 1e-4, f"{name}: the gradient of {key} is only {share:.1e} of the largest"

    # A tied weight goes by its first name alone.
    saved = model.state_dict()
    tensors = {key: value for key, value in [*model.named_parameters(), *model.named_buffers()] if key in saved}
    tensors |= {f"gradient.{key}": gradient for key, gradient in gradients.items()}
    tensors |= {f"batch.{key}": value for key, value in batch.items()} | {"loss": loss}
    plain = {key: tensor.detach().float().contiguous() for key, tensor in tensors.items()}
    save_file(plain, FOLDER / f"{name}.safetensors")


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    steps: dict[str, Callable[[], Step]] = {step.__name__: step for step in (t5, swin, detr, wav2vec2, mamba)}
    steps |= {"whisper": whisper, "windowed_whisper": lambda: whisper(window=(4, 1))}
    for name, step in steps.items():
        torch.manual_seed(0)
        write(name, *step())


if __name__ == "__main__":
    main()
