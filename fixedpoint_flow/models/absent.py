"""The model of a stored run whose network is its author's code, when that is not at hand."""

from typing import NoReturn

import flax.linen as nn

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.models.base import Family, Model
from fixedpoint_flow.support.errors import UserError


class _Elsewhere(nn.Module):
    file: str


class AbsentModel(Model):
    """Holds the weights. Whatever needs the network says which file to pass."""

    def _refuse(self, *_: Tree, **__: Tree) -> NoReturn:
        raise UserError(f"this run's network is code of its own: {needs(self.network.file)}")

    trunk = fresh_params = as_student = logits = _refuse


def needs(file: str) -> str:
    """How to supply the code of a run."""
    return (
        f"pass {file}, or the experiment that uses it, as --config; or pass --trust_code to run "
        "the copy in the run's folder (in Python, config= or trust_code=True)"
    )


def absent_family(name: str) -> Family:
    """Stands for a user's family. Build it with the field `file`."""
    return Family(name, _Elsewhere, AbsentModel)
