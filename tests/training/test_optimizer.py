import copy

import pytest
import torch

from heddle.data.batch import Lookup
from heddle.models.embedding import LearnedTable
from heddle.settings import TrainerSettings
from heddle.training.optim import Optimizer
from tests.jobs import trainer_for, weights_after

TORCH = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


@pytest.mark.parametrize("kind", ["adam", "adamw"])
def test_it_equals_torchs_class_exactly_and_goes_on_from_its_state(kind):
    theirs = torch.nn.ParameterList(torch.randn(shape) for shape in [(5, 3), (7,), (2, 2)])
    reference, ours = TORCH[kind](theirs, 0.01, weight_decay=0.1, fused=True), copy.deepcopy(theirs)
    for step in range(6):
        if step % 2 == 0:
            optimizer = Optimizer(ours, TrainerSettings(optimizer=kind, weight_decay=0.1))
            state = {"dense": reference.state_dict(), "steps": step, "averages": []}
            optimizer.load_state_dict(state)
        for number in [0, 1, 2] if step > 2 else [step % 2]:
            theirs[number].grad = torch.randn_like(theirs[number])
            ours[number].grad = theirs[number].grad.clone()
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        found, expected = optimizer.state_dict()["dense"]["state"], reference.state_dict()["state"]
        torch.testing.assert_close((list(ours), found), (list(theirs), expected), rtol=0, atol=0)


@pytest.mark.parametrize("kind", TORCH)
def test_clipping_warm_up_and_a_scheduler_act_on_layers_and_tables_as_in_torch(kind):
    """Every step uses every row, so that a table is as any other weight."""
    table, linear = LearnedTable(6, 3, std=1), torch.nn.Linear(3, 2)
    rows, twin = torch.nn.Parameter(table.weight.detach().clone()), copy.deepcopy(linear)
    decays = {"weight_decay": 0.1, "embedding_weight_decay": 0.1}
    settings = TrainerSettings(optimizer=kind, grad_clip=0.5, warmup_steps=3, **decays)
    ours = Optimizer(torch.nn.ModuleList([table, linear]), settings)
    theirs = TORCH[kind]([{"params": [rows]}, {"params": twin.parameters()}], weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(ours, 0.5)
    for step in range(5):
        lookup = Lookup(torch.arange(6), torch.arange(7), torch.arange(6), None)
        linear(table(lookup)).square().sum().backward()
        twin(rows).square().sum().backward()
        assert torch.nn.utils.clip_grad_norm_([rows, *twin.parameters()], 0.5) > 0.5
        for group in theirs.param_groups:
            group["lr"] = 0.01 * 0.5**step * min(1, (step + 1) / 3)
        # As in torch's SparseAdam, a table's eps is added before the correction of the bias.
        theirs.param_groups[0]["eps"] = 1e-8 / (1 - 0.999 ** (step + 1)) ** 0.5
        for each in (ours, theirs):
            each.step()
            each.zero_grad()
        scheduler.step()
    torch.testing.assert_close(
        [table.weight, linear.weight], [rows, twin.weight], atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("job", ["node_classification", "link_prediction", "edge_regression"])
def test_accumulated_batches_give_the_weights_of_one_large_batch(job):
    def weights(turns):
        groups = {"model": {"dropout": 0.0}, "sampler": {"batch_size": 16 // turns}}
        return weights_after(trainer_for(job, trainer={"accumulate": turns}, **groups), 4)

    torch.testing.assert_close(weights(4), weights(1), atol=2e-6, rtol=0)
