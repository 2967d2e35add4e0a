"""A stand-in model for a stored run whose network is a user's code that has not been supplied."""

from typing import NoReturn

import flax.linen as nn

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.models.base import Family, Model
from fixedpoint_flow.support.errors import UserError


class _Elsewhere(nn.Module):
    file: str


class AbsentModel(Model):
    """A model with parameters alone. A call that needs the network says which file to pass."""

    def _refuse(self, *_: Tree, **__: Tree) -> NoReturn:
        raise UserError(f"this run's network needs its author's code: {needs(self.network.file)}")

    trunk = fresh_params = as_student = logits = _refuse


def needs(file: str) -> str:
    """Words the advice on how to supply a run's code.

    Args:
      file: the name of the file that defines the code.

    Returns:
      The advice, for the end of an error message.
    """
    return (
        f"pass {file}, or the experiment that uses it, as --config; or pass --trust_code to run "
        "the copy in the run's folder (in Python, config= or trust_code=True)"
    )


def absent_family(name: str) -> Family:
    """Makes a stand-in for a user's family.

    Args:
      name: the name of the user's family.

    Returns:
      A family of `AbsentModel`. Its network has the one field `file`, the name of the user's file.
    """
    return Family(name, _Elsewhere, AbsentModel)
