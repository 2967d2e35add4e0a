"""Formulas for FLOPs and memory. The compiler counts the FLOPs of a loop's body only once."""

import jax

from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.models.base import count_params
from fixedpoint_flow.training.building import Networks

# What the backward pass needs of one token in one block, in units of the width.
_KEPT_A_BLOCK = 24


def update_flops(stage: Stage, networks: Networks, length: int) -> float | None:
    """Estimates the FLOPs of one update, with the encoder but no recomputation or optimiser.

    Args:
      stage: the stage's settings.
      networks: the stage's networks.
      length: the number of tokens in a row, L.

    Returns:
      The FLOPs; None where there is no formula, as for a user's loss or network, or a student of
      another size.
    """
    student, method = networks.student, stage.method
    if callable(stage.objective) or not (method.passes and student.family.pass_flops):
        return None
    if stage.parent and any(value is not None for value in stage.network.values()):
        return None
    one = student.family.pass_flops(student.network, length)
    loss = stage.loss_defaults | stage.loss
    share = stage.decoder_share * student.head.decoder_passes
    head = share and 2 * length * student.latent_dim * student.network.vocab_size
    row = (1 - share) * method.passes(stage.objective, loss) * one + share * 3 * (one + head)
    shortlist = getattr(student.network, "shortlist", 0)
    if method.listed_passes and (shortlist or student.head.predicts_tokens):
        size, (whole, listed) = student.network.vocab_size, method.listed_passes(loss)
        columns = shortlist + stage.group_size * length if 0 < shortlist < size else size
        few = student.family.pass_flops(student.network.clone(vocab_size=columns), length)
        row = whole * one + listed * few
    if networks.encoder is not None:
        row += networks.encoder.flops(length) / stage.reuse
    return float(stage.batch_size * row)


def held_bytes(networks: Networks, length: int) -> int:
    """Estimates the memory that training holds between updates.

    Args:
      networks: the stage's networks.
      length: the number of tokens in a row, L.

    Returns:
      The bytes of the frozen networks, and of the parameters, EMA, momentum and gradient of the
      trained ones.
    """
    frozen = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(networks))
    trained = [
        m.abstract_params(length) for m in (networks.student, *networks.auxiliaries.values())
    ]
    return int(frozen + 4 * 4 * count_params(trained))


def working_bytes(networks: Networks, length: int, remat: bool) -> int:
    """Estimates the memory that each row adds to an update, if the student is a stack of blocks.

    Args:
      networks: the stage's networks.
      length: the number of tokens in a row, L.
      remat: whether the backward pass recomputes the activations of each block.

    Returns:
      The bytes, roughly.
    """
    depth, width = (getattr(networks.student.network, name, 0) for name in ("depth", "width"))
    kept = depth + _KEPT_A_BLOCK if remat else depth * _KEPT_A_BLOCK
    return int(length * kept * width * networks.student.dtype.itemsize)
