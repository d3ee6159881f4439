"""The models, by the name that `model=` gives them."""

from typing import TYPE_CHECKING

from heddle.data.dataset import Dataset
from heddle.models import auto, custom, graphsage, hgt, mlp, paths, pyg, rgat, rgcn
from heddle.models.base import LayerSettings, ModelShape
from heddle.models.gnn import Gnn
from heddle.runtime.options import all_kinds, own_kind

MODELS: dict[str, type[LayerSettings]] = {
    "rgcn": rgcn.RgcnSettings,
    "graphsage": graphsage.SageSettings,
    "rgat": rgat.RgatSettings,
    "hgt": hgt.HgtSettings,
    "paths": paths.PathSettings,
    "mlp": mlp.MlpSettings,
    "trees": mlp.MlpSettings,  # Its network only stands in for one, and is never run.
    "pyg": pyg.PygSettings,
    "custom": custom.CustomSettings,
    "auto": auto.AutoSettings,
}

if TYPE_CHECKING:
    ModelSettings = pyg.PygSettings
else:
    ModelSettings = all_kinds(f"{__name__}.ModelSettings", LayerSettings, MODELS, default="rgcn")


def build_model(settings: LayerSettings, shape: ModelShape, backend: str = "auto") -> Gnn:
    return own_kind(settings, MODELS).build(shape, backend)


def with_model_inputs(dataset: Dataset, settings: LayerSettings) -> Dataset:
    return own_kind(settings, MODELS).model_inputs(dataset)
