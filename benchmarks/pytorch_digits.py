"""models/digits.ebm in PyTorch, as quick as it runs without a compiler: channels last, and the fused Adam."""

import torch
from torch.nn import functional

DECAY = 1e-4


def _images(data):
    return torch.tensor(data["x"][..., None] / 255, dtype=torch.float32).permute(0, 3, 1, 2)


class TorchDigits:
    def __init__(self, model, glyphs, data, threads):
        """It starts from the model's weights, whose layout is PyTorch's `channels_last`."""
        torch.set_num_threads(threads)
        self.params = {name: torch.tensor(value, requires_grad=True) for name, value in model.params.items()}
        self.centres = 2 * torch.tensor(glyphs, dtype=torch.float32) - 1
        self.x, self.y = _images(data), torch.tensor(data["y"], dtype=torch.int64)

    def _layer(self, name):
        return self.params[f"G.{name}.weight"], self.params[f"G.{name}.bias"]

    def _energies(self, x):
        for weight, bias in map(self._layer, ("conv1", "conv2")):
            x = functional.max_pool2d(functional.conv2d(x, weight.permute(0, 3, 1, 2), bias), 2).relu()
        weight, bias = self._layer("dense1")
        hidden = functional.linear(x.permute(0, 2, 3, 1).flatten(1), weight.flatten(1), bias).relu()
        return (functional.linear(hidden, *self._layer("dense2"))[:, None] - self.centres).square().sum(2) / 2

    def _loss(self, x, y):
        energies = self._energies(x)
        return energies.gather(1, y[:, None]).mean() + functional.cross_entropy(-energies, y)

    def _named(self, part):
        return [value for name, value in self.params.items() if name.endswith(part)]

    def loss_and_grad(self):
        loss = self._loss(self.x, self.y) + DECAY * sum(weight.square().sum() for weight in self._named("weight"))
        slopes = torch.autograd.grad(loss, [*self.params.values()])
        return loss.item(), {name: slope.numpy() for name, slope in zip(self.params, slopes, strict=True)}

    def epochs(self, epochs, batch_size, rate):
        groups = [{"params": self._named("weight"), "weight_decay": 2 * DECAY}, {"params": self._named("bias")}]
        optimizer = torch.optim.Adam(groups, rate, fused=True)
        batches = [(self.x[own], self.y[own]) for own in torch.randperm(len(self.y)).split(batch_size)]
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * len(batches))
        for _ in range(epochs):
            for number in torch.randperm(len(batches)).tolist():
                optimizer.zero_grad()
                self._loss(*batches[number]).backward()
                optimizer.step()
                schedule.step()
            yield

    @torch.no_grad()
    def accuracy(self, data):
        return float((self._energies(_images(data)).argmin(1).numpy() == data["y"]).mean())
