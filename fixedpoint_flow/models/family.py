"""A kind of network: how it is built from settings, and read from other code's checkpoints."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import flax.linen as nn
import numpy as np

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.models.base import NOT_STORED, Flow, Model
from fixedpoint_flow.support import options
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Json, OneOf

_FROM_THE_TEXT = ("vocab_size", "latent_dim")

Tensors = Mapping[str, np.ndarray]


class Imported(NamedTuple):
    """What a checkpoint implies: fields of a manifest, constants, and the network's tensors."""

    description: Json
    constants: dict[str, np.ndarray]
    tensors: Tensors


@dataclasses.dataclass(frozen=True)
class Importer:
    """How a family's PyTorch checkpoints are read and written.

    Attributes:
      kinds: those that a file with these tensors can be; none for a file of another family.
      describe: reads the sizes from a file's tensors.
      renames: rules that, each in turn, rewrite a weight's dotted path into its tensor's name.
      check_export: refuses a model that the authors' code cannot compute. None: never exported.
    """

    kinds: Callable[[Tensors], tuple[str, ...]]
    describe: Callable[[Tensors, Path], Imported]
    renames: tuple[tuple[str, str], ...]
    check_export: Callable[[Model], None] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """A kind of network.

    Attributes:
      name: stands in a run's manifest.
      network: a Flax module's class. Its fields are the keys of a stage's `network`, but for
        `vocab_size`, `latent_dim`, `dtype` and `remat`, which are filled in if it has them.
      model: says how the network is called: `Model` for latents, `TokenModel` for tokens.
      sizes: named sets of fields, for `network.size`.
      pass_flops: the FLOPs of a pass of a network over one row of a length, if they are known.
      importer: for checkpoints of other code.
    """

    name: str
    network: type[nn.Module]
    model: type[Model] = Model
    sizes: Mapping[str, Mapping[str, int]] = dataclasses.field(default_factory=dict)
    pass_flops: Callable[..., float] | None = None
    importer: Importer | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.network, type) and issubclass(self.network, nn.Module)):
            raise UserError("a Family takes a name and a Flax module's class, not an instance")

    @property
    def options(self) -> dict[str, options.Option]:
        """The keys of a stage's `network`."""
        fields = options.of(self.network).items()
        known = {k: v for k, v in fields if k not in (*NOT_STORED, *_FROM_THE_TEXT)}
        size = options.Option(Annotated[str, OneOf(tuple(self.sizes))], None)
        return {"size": size, **known} if self.sizes else known

    def fields(self, settings: Json) -> Json:
        """The network's fields that a stage's `network` sets."""
        given = {name: value for name, value in settings.items() if value is not None}
        return {
            **(self.sizes[given.pop("size")] if self.sizes and "size" in given else {}),
            **given,
        }

    def build(self, network: Json, flow: Json, table: Tree = None) -> Model:
        """A model without weights."""
        known = options.of(self.network)
        fields = {
            k: tuple(v) if isinstance(v, list) else v for k, v in network.items() if k in known
        }
        module = self.network(**fields)
        return self.model.suited_to(module)(None, table, module, Flow(**flow), self)
