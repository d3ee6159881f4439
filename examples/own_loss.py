"""A training loop on `heddle.prepare`, with a loss of its own. It also runs under `torchrun`."""

import torch
from torch.nn import functional

import heddle

# Without a graph, this takes the bundled one, where the task is to classify WordNet's verbs.
job = heddle.prepare(model="rgcn", tracking="none")
optimizer = job.optimizer()


def focal_loss(logits: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """Cross-entropy that cares less about the examples that are already right."""
    losses = functional.cross_entropy(logits, classes, reduction="none")
    return (losses * (1 - (-losses).exp()) ** 2).mean()


for epoch in range(3):
    for batch in job.loader("train"):
        optimizer.zero_grad()
        focal_loss(job.model(batch), *batch.targets).backward()
        optimizer.step()
    print(f"epoch {epoch + 1}: {job.evaluate('valid')}")

run = job.save()  # An ordinary run, in a new folder under runs/.
accuracy = run.summary["test"]["accuracy"]
print(f"test accuracy: {accuracy:.3f}; report: {run.run_dir / 'report.html'}")
