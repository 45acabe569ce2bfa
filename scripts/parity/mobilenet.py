"""MobileNetV3 as a classifier: its maps, logits, running statistics and gradients."""

from collections import defaultdict

import torch
from torch import Tensor
from torchvision.models import mobilenet_v3_large

from .figures import Arrays, Figure, distance, worst

RETURNED = (2, 4, 7, 16)


class Reference:
    """Computes what `results` does in testing/parity/src/mobilenet.rs."""

    def __init__(self, weights: Arrays, images: Tensor, device: str) -> None:
        model, images = mobilenet_v3_large().to(device), images.to(device)
        model.load_state_dict(weights, strict=True)
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for mode in ("eval", "train"):
            model.train(mode == "train").zero_grad()
            maps = [images]
            for layer in model.features:
                maps.append(layer(maps[-1]))
            outputs = [maps[1 + layer] for layer in RETURNED] + ([model(images)] if mode == "eval" else [])
            torch.stack([output.tanh().mean() for output in outputs]).sum().backward()
            parts |= {f"output.{mode}.{index}": [output.detach()] for index, output in enumerate(outputs)}
            for name, parameter in model.named_parameters():
                if parameter.grad is not None:
                    parts[".".join(["gradient", mode, *name.split(".")[:2]])].append(parameter.grad)
        parts["output.statistics"] = [value for name, value in model.named_buffers() if "running" in name]
        self.results = {f"mobilenet.{name}": torch.cat([part.flatten() for part in of]) for name, of in parts.items()}

    def compare(self, ours: Arrays) -> list[Figure]:
        def distances(prefix: str) -> dict[str, float]:
            names = [name for name in self.results if name.startswith(f"mobilenet.{prefix}")]
            return {name: distance(ours[name], self.results[name]) for name in names}

        return [
            worst("MobileNetV3's maps, logits and statistics", distances("output"), 1e-4),
            worst("MobileNetV3's gradient of each layer", distances("gradient"), 3e-2),
        ]
