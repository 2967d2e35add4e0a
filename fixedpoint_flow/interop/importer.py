"""What the reader of another codebase's checkpoints provides."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fixedpoint_flow.models.base import Family, Model
from fixedpoint_flow.support.options import Json

Tensors = Mapping[str, np.ndarray]


class Imported(NamedTuple):
    """What an importer reads from a checkpoint.

    Attributes:
      description: fields of the run's manifest, `network`, `flow` and `latents` among them.
      constants: the constants of the latent space.
      tensors: the tensors that hold the network's parameters, by name.
    """

    description: Json
    constants: dict[str, np.ndarray]
    tensors: Tensors


@dataclasses.dataclass(frozen=True)
class Importer:
    """How a family's PyTorch checkpoints are read and written.

    Attributes:
      family: the family whose models these checkpoints hold.
      kinds: gives the kinds that a file with these tensors can be; none for another family's file.
      describe: reads the sizes from a file's tensors.
      renames: rules that, each in turn, rewrite a parameter's dotted path into its tensor's name.
      check_export: refuses a model that the authors' code cannot compute. A family with None is
        never exported.
    """

    family: Family
    kinds: Callable[[Tensors], tuple[str, ...]]
    describe: Callable[[Tensors, Path], Imported]
    renames: tuple[tuple[str, str], ...]
    check_export: Callable[[Model], None] | None = None
