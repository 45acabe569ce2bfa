"""The logits of the classifiers."""

from collections.abc import Callable

import torch
from torchvision.models import get_model

from .figures import Arrays, Figure, distance


class Reference:
    def __init__(self, read_weights: Callable[[str], Arrays], device: str) -> None:
        # The sides are odd, so that every stride has something left over.
        images = torch.randn(4, 3, 97, 131)
        self.inputs = {"resnet.images": images}
        self.logits: Arrays = {}
        for name in ("resnet18", "resnet34", "resnet50"):
            model = get_model(name).to(device)
            model.load_state_dict(read_weights(name), strict=True)
            with torch.no_grad():
                self.logits[f"{name}.eval"] = model.eval()(images.to(device))
                self.logits[f"{name}.train"] = model.train()(images.to(device))

    def compare(self, ours: Arrays) -> list[Figure]:
        return [Figure(f"logits of {name}", distance(ours[name], value), 1e-4) for name, value in self.logits.items()]
