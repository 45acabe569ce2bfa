"""Moves a few biases, so that no ReLU's input is within rounding of zero on the fixture's batch.

At such an input the gradient jumps, and devices disagree on which side it lies. One flip moves a layer's gradient by
about 1e-3, so a fixture with any would hold only on the machine that wrote it.
"""

from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN

from .figures import Arrays
from .training import Step

# In units of the layer's root mean square.
CLEARANCE = 2e-5
MAX_PASSES = 8


def nearest_gap(values: Tensor, width: float) -> Tensor:
    """The middle of the gap nearest to zero, among those between the values that are this wide."""
    values = values.sort().values
    middles = ((values[1:] + values[:-1]) / 2)[values.diff() > width]
    return middles[middles.abs().argmin()]


def avoid(model: MaskRCNN, images: list[Tensor], targets: list[Arrays]) -> Arrays:
    """Returns, for each bias that moved, rows of a channel and its new value."""
    biases = {name: value for name, value in model.state_dict().items() if name.endswith(".bias")}
    before = {name: bias.clone() for name, bias in biases.items()}
    added: list[Tensor] = []
    seen: dict[Tensor, Tensor] = {}
    moves = 0

    def relu(x: Tensor, inplace: bool = False) -> Tensor:
        nonlocal moves
        if x.requires_grad:
            # The RPN's bias serves every level, so its earlier inputs count too.
            bias, own = added[-1], x.detach().transpose(0, 1).flatten(1)
            channels = seen[bias] = torch.cat([seen.get(bias, own[:, :0]), own], 1)
            clearance = CLEARANCE * float(channels.square().mean().sqrt())
            for channel in (channels.abs().amin(1) < clearance).nonzero().flatten():
                shift = nearest_gap(channels[channel], 2.5 * clearance)
                x.data[:, channel] -= shift
                bias.data[channel] -= shift
                channels[channel] -= shift
                moves += 1
        return x.relu()

    with ExitStack() as stack:
        stack.enter_context(patch.object(nn.functional, "relu", relu))
        for name in biases:
            layer = model.get_submodule(name.removesuffix(".bias"))
            stack.enter_context(layer.register_forward_hook(lambda layer, _in, _out: added.append(layer.bias)))
        # Moving the RPN's bias moves the RoIs, so one pass does not settle it.
        for _ in range(MAX_PASSES):
            moves = 0
            seen.clear()
            Step(model, images, targets, backward=False)
            if not moves:
                break
        else:
            raise RuntimeError(f"{moves} biases still moved in pass {MAX_PASSES}")
    moved = {name: (bias != before[name]).nonzero().flatten() for name, bias in biases.items()}
    return {f"moved.{name}": torch.stack([at, biases[name][at]], 1) for name, at in moved.items() if len(at)}
