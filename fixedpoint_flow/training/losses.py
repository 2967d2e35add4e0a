"""A stage's losses in the one form that an update calls."""

import jax
import jax.numpy as jnp

from fixedpoint_flow.config.stage import Stage
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.methods.base import LossFunction
from fixedpoint_flow.objectives import rows
from fixedpoint_flow.objectives.decoder import decoder_loss
from fixedpoint_flow.support import options
from fixedpoint_flow.support.options import Json
from fixedpoint_flow.training.building import Networks


def _call(
    loss: LossFunction,
    key: Array,
    networks: Networks,
    batch: rows.Batch,
    settings: Json,
    clocks: Json,
) -> rows.Loss:
    """Calls a loss with its section `loss`, and with any clock or auxiliary that it names."""
    offered = clocks | networks.auxiliaries
    wanted = {name: offered[name] for name in options.of(loss, skip=4) if name in offered}
    result = loss(key, networks.student, networks.teacher, batch, **wanted | settings)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise ValueError("a loss returns (a number, a dict of metrics)")
    return jnp.mean(result[0]), result[1]


def student_loss(
    stage: Stage, key: Array, networks: Networks, batch: rows.Batch, clocks: Json
) -> rows.Loss:
    """Computes the stage's objective on some rows of a group, and the decoder's loss on the rest.

    Args:
      stage: the stage's settings.
      key: the random key.
      networks: the stage's networks, with their parameters.
      batch: the `group_size` rows of one group.
      clocks: `progress` and `round_index`, which a loss gets if it has arguments of those names.

    Returns:
      The scalar loss, in which the decoder's has the weight `decoder_share`, and the metrics.
    """
    student, keys = networks.student, jax.random.split(key)
    share = stage.decoder_share * student.head.decoder_passes
    decoded, others = rows.split_rows(batch, rows.count_rows(share, stage.group_size))
    loss, metrics = _call(stage.loss_function, keys[0], networks, others, stage.loss, clocks)
    if not share:
        return loss, metrics
    decoding, more = decoder_loss(
        keys[1],
        student.readout,
        decoded,
        noise_scale=stage.decoder_noise,
        guidance=student.flow.guidance,
    )
    return (1 - share) * loss + share * decoding, {**metrics, **more}


def _batch(key: Array, networks: Networks, marked: Array, reuse: int) -> tuple[Array, rows.Batch]:
    """Returns a new key, and the rows `reuse` times over with their latents and prompts."""

    def repeated(batch: Tree) -> Tree:
        return jax.tree.map(lambda a: jnp.concatenate([a] * reuse), batch)

    prompter, encoder = networks.prompter, networks.encoder
    ids = prompter.unmarked(marked) if prompter else marked
    if prompter and encoder and encoder.reads_ahead:
        # The latents depend on the prompt, so the copies of a text share one.
        key, prompt_key = jax.random.split(key)
        batch = {"x1": encoder(ids, prompter.known(prompt_key, marked)), "tokens": ids}
        return key, repeated(batch | prompter.draw(prompt_key, batch, marked))
    batch = {"x1": encoder(ids), "tokens": ids} if encoder else networks.student.batch(ids)
    batch = repeated(batch)
    if prompter:
        key, prompt_key = jax.random.split(key)
        marked = repeated(marked) if prompter.has_marks else batch["tokens"]
        batch |= prompter.draw(prompt_key, batch, marked)
    return key, batch


def group_loss(
    stage: Stage, auxiliary: str, key: Array, networks: Networks, ids: Array, clocks: Json
) -> dict[str, Array]:
    """Encodes one group of rows, draws its prompts, and computes one network's loss on it.

    Args:
      stage: the stage's settings.
      auxiliary: the name of the auxiliary network whose loss is wanted; empty for the student.
      key: the random key.
      networks: the stage's networks, with their parameters.
      ids: the group's token ids `[group_size // reuse, L]`, with any marks of the prompter.
      clocks: as for `student_loss`.

    Returns:
      The metrics by name, with the scalar loss as `loss`.
    """
    key, batch = _batch(key, networks, ids, stage.reuse)
    if auxiliary:
        (function,) = (a.loss for a in stage.method.auxiliaries if a.name == auxiliary)
        loss, metrics = _call(
            function, key, networks, batch, stage.auxiliaries[auxiliary].loss, clocks
        )
    else:
        loss, metrics = student_loss(stage, key, networks, batch, clocks)
    return {**metrics, "loss": loss}
