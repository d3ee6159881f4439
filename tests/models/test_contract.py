"""The public contract suite, on sound layers and on planted faults."""

import random

import pytest
import torch
from torch import nn

from heddle.models import Needs
from heddle.models.messages import bag_terms
from heddle.models.rgcn import RGCNLayer
from heddle.runtime.errors import HeddleError
from heddle.testing import check_layer, main
from tests.helpers import python
from tests.models.own_layers import Averaged, Difference


def finishing(change):
    return type(
        "Faulty", (Averaged,), {"finish": lambda self, out, block: change(self, out, block)}
    )


class FirstRowsAsRoots(Averaged):
    def roots(self, rows, bags):
        return rows[: len(bags.roots)]


class ReadsOrder(Averaged):
    def finish(self, out, block):
        return out + self.firsts

    def forward(self, sources, block):
        self.firsts = torch.zeros(len(block.degree), 1)
        for rows, bags in zip(sources, block.bags, strict=True):
            self.firsts.index_add_(0, bags.dst, rows[bags.index[bags.bag_ptr[:-1]], :1].detach())
        return super().forward(sources, block)


class DetachesSources(Averaged):
    def forward(self, sources, block):
        return super().forward([rows.detach() for rows in sources], block)


class ChangesSources(Averaged):
    def forward(self, sources, block):
        out = super().forward([rows.clone() for rows in sources], block)
        sources[0].data.zero_()
        return out


class LooseTensor(Averaged):
    def __init__(self, shape):
        super().__init__(shape)
        self.shift = torch.randn(shape.out_channels)

    def finish(self, out, block):
        return out + self.shift


class ReadsValuesWhenBuilt(Averaged):
    def __init__(self, shape):
        super().__init__(shape)
        self.scale = torch.ones(1).item()


class IgnoresEdgeAttr(Averaged):
    def gated(self, rows, edge_attr):
        return rows


class FailsOnEdgeAttr(Averaged):
    def gated(self, rows, edge_attr):
        return rows if edge_attr is None else rows * edge_attr


class WrongReduce(RGCNLayer):
    def __init__(self, shape):
        super().__init__(shape, aggr="sum")

    def forward(self, sources, block):
        messages = bag_terms(sources, block, self.weights(), "mean", self.shape.backend)
        return self.root(sources, block, messages)


FAULTS = {
    "must return a row for each destination": finishing(lambda _, out, __: out[1:]),
    "Is a degree zero": finishing(lambda _, out, block: out / block.degree[:, None]),
    "empty bags.*it raised": finishing(lambda _, out, __: out + 0 * out.max()),
    "gradient of .* holds NaN": finishing(lambda _, out, __: out + (0 * out).sqrt()),
    "Is it detached": finishing(lambda _, out, __: out.detach()),
    "no gradient reaches `sources`": DetachesSources,
    "Is dropout left on": finishing(lambda _, out, __: nn.functional.dropout(out)),
    "cannot resume": finishing(lambda self, out, _: out + self.training * 99 * random.random()),
    "changes `sources` in place": ChangesSources,
    "other seeds: the output changes": finishing(lambda _, out, __: out - out.mean(0)),
    "Bags.roots": FirstRowsAsRoots,
    "order of a bag": ReadsOrder,
    "layer by layer": finishing(lambda _, out, __: out + torch.is_grad_enabled()),
    "between `Reduced` bags and rows": WrongReduce,
    "after loading": LooseTensor,
    "meta device": ReadsValuesWhenBuilt,
    "ignores `edge_attr`": IgnoresEdgeAttr,
    "with edge features.\n.*it raised RuntimeError": FailsOnEdgeAttr,
}


@pytest.mark.slow
@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_is_named(message):
    with pytest.raises(AssertionError, match=message):
        check_layer(FAULTS[message])


@pytest.mark.parametrize("layer", [Averaged, Difference])
def test_sound_layers_pass_and_the_callers_generator_stays(layer):
    before = torch.get_rng_state()
    check_layer(layer, dropout=0.3)
    assert torch.equal(before, torch.get_rng_state())


def test_a_layer_that_says_it_reads_order_may():
    check_layer(type("Ordered", (ReadsOrder,), {"needs": Needs(each_edge=True, ordered=True)}))


def test_lazy_weights_and_unknown_options_are_refused():
    class Lazy(Averaged):
        def __init__(self, shape):
            super().__init__(shape)
            self.last = nn.LazyLinear(shape.out_channels)

    with pytest.raises(HeddleError, match="lazy weights"):
        check_layer(Lazy)
    with pytest.raises(HeddleError, match="unexpected keyword argument 'drop'"):
        check_layer(Averaged, drop=0.1)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ("tests.models.own_layers.Averaged dropout=0.2", 0, "passes all"),
        ("tests.models.test_contract.LooseTensor", 1, "- state_dict: the output changes"),
        ("tests.models.test_contract.FailsOnEdgeAttr", 1, "in gated"),  # With the traceback.
        ("tests.models.own_layers.Nothing", 2, "cannot be imported"),
    ],
)
def test_the_command(arguments, status, said, capsys):
    assert main(arguments.split()) == status
    assert said in "".join(capsys.readouterr())


@pytest.mark.slow
def test_the_command_finds_a_module_in_the_current_folder(tmp_path):
    (tmp_path / "mine.py").write_text("from heddle.models.mlp import MlpLayer as Mine")
    result = python("-m", "heddle.testing", "mine.Mine", cwd=tmp_path)
    assert result.returncode == 0 and "mine.Mine passes" in result.stdout, result.stderr
