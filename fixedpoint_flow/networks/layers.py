"""Layers that the networks share."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core import chips, gradients
from fixedpoint_flow.core.precision import dot, dot_to_float32
from fixedpoint_flow.core.types import Array, Tree
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.support.options import Range

XAVIER = nn.initializers.xavier_uniform()
ZEROS = nn.initializers.zeros
Depth = Annotated[int, Range(1, 512)]


class Affine(NamedTuple):
    """The map `x @ kernel + bias`, computed in the precision of its input.

    Rearranging a map's parameters costs far less than rearranging its output for every token.

    Attributes:
      kernel: the matrix, `[inputs, features]`.
      bias: the bias, `[features]`, or None.
    """

    kernel: Array
    bias: Array | None

    def __call__(self, x: Array) -> Array:
        """Applies the map to the last axis.

        Args:
          x: the input, `[..., inputs]`.

        Returns:
          The output, `[..., features]`.
        """
        # A CPU has no fast sum in bfloat16, and the gradient of the bias is a sum.
        multiply = dot_to_float32 if chips.on_cpu() else dot
        y = multiply(x.reshape(-1, x.shape[-1]), self.kernel)
        y = y if self.bias is None else y + self.bias.astype(y.dtype)
        return y.astype(x.dtype).reshape(*x.shape[:-1], -1)

    def outputs(self, arrange: Callable[[Array], Array]) -> "Affine":
        """Folds a selection or reordering of the outputs into the parameters.

        Args:
          arrange: picks or reorders the entries of an array's last axis.

        Returns:
          The map `x ↦ arrange(self(x))`.
        """
        return Affine(arrange(self.kernel), None if self.bias is None else arrange(self.bias))

    def split(self, parts: int) -> list["Affine"]:
        """Splits the map along its outputs.

        Args:
          parts: the number of equal parts.

        Returns:
          One map for each part of the output, in order.
        """
        kernels = jnp.split(self.kernel, parts, axis=-1)
        biases = [None] * parts if self.bias is None else jnp.split(self.bias, parts)
        return list(map(Affine, kernels, biases))

    def after(self, gain: Array) -> "Affine":
        """Folds a scaling of the inputs into the kernel.

        Args:
          gain: the factor of each input channel, `[inputs]`.

        Returns:
          The map `x ↦ self(gain * x)`.
        """
        return Affine(gain[:, None] * self.kernel, self.bias)


class Linear(nn.Module):
    """A dense layer on the last axis, whose parameters are also available as an `Affine`.

    Attributes:
      features: the number of output channels.
      use_bias: whether the layer has a bias.
      kernel_init: the initialiser of the kernel.
    """

    features: int
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = XAVIER

    @nn.compact
    def map(self, inputs: int) -> Affine:
        """Returns the layer's parameters without applying them.

        Args:
          inputs: the number of input channels.

        Returns:
          The map from `[..., inputs]` to `[..., features]`.
        """
        kernel = self.param("kernel", self.kernel_init, (inputs, self.features))
        return Affine(
            kernel, self.param("bias", ZEROS, (self.features,)) if self.use_bias else None
        )

    def __call__(self, x: Array) -> Array:
        """Applies the layer to the last axis.

        Args:
          x: the input, `[..., inputs]`.

        Returns:
          The output, `[..., features]`.
        """
        return self.map(x.shape[-1])(x)


class PositionMixer(nn.Module):
    """Mixes the positions of a row by a learned matrix for each head, in place of attention.

    Where the positions that matter to each other are always the same, as on a board, these matrices
    are learned far sooner than queries and keys that would find them.
    """

    @nn.compact
    def __call__(self, values: Array) -> Array:
        """Computes `Σₖ M[head, q, k] values[k, head]` for each position q.

        Args:
          values: the values, `[B, S, heads, n]`.

        Returns:
          The mixed values with the heads joined, `[B, S, heads * n]`.
        """
        rows, length, heads, _ = values.shape
        init = nn.initializers.normal(1 / length)
        # With three axes the kernel gets Adam, which finds these matrices sooner than Muon does.
        matrices = self.param("kernel", init, (heads, length, length)).astype(values.dtype)
        precision = None if values.dtype == jnp.bfloat16 else "highest"
        mixed = jnp.einsum("hqk,bkhn->bqhn", matrices, values, precision=precision)
        return mixed.reshape(rows, length, -1)


class Positions(nn.Module):
    """A learned vector for each position of a row, which tells a network where a token stands.

    The rotary embedding gives only the distances between tokens. From those alone, a network that
    reads noise finds it hard to tell how far it is from either end.
    """

    @nn.compact
    def __call__(self, length: int, width: int) -> Array:
        """Returns the vectors. Their number is that of the rows at initialisation.

        Args:
          length: L, the length of a row.
          width: the width of the hidden states.

        Returns:
          The vectors, `[L, width]`.
        """
        if self.has_variable("params", "embedding"):
            trained = len(self.get_variable("params", "embedding"))
            check_length(trained, length, "network.positions is set")
        return self.param("embedding", nn.initializers.normal(0.5), (length, width))


class Gain(nn.Module):
    """The learned gain of an RMS norm, held apart so that the next operation can absorb it."""

    @nn.compact
    def __call__(self, channels: int) -> Array:
        """Returns the gain, which is initialised to ones.

        Args:
          channels: the number of channels.

        Returns:
          The gain, `[channels]`.
        """
        return self.param("scale", nn.initializers.ones, (channels,))


def inverse_rms(x: Array) -> Array:
    """Computes the factor that scales the last axis to a root mean square of 1.

    Args:
      x: the activations, `[..., channels]`.

    Returns:
      `(mean(x²) + 1e-6)^(-1/2)` in float32, `[..., 1]`.
    """
    return jax.lax.rsqrt(jnp.mean(x.astype(jnp.float32) ** 2, axis=-1, keepdims=True) + 1e-6)


def rms_norm(x: Array) -> Array:
    """Applies the RMS norm, without a gain, to the last axis.

    Args:
      x: the activations, `[..., channels]`.

    Returns:
      The normalised activations, with the shape and dtype of `x`.
    """
    return (x * inverse_rms(x)).astype(x.dtype)


def of_normed(maps: Sequence[Affine], x: Array) -> list[Array]:
    """Applies several maps to `rms_norm(x)`, for results that an element-wise operation reads next.

    Where no gradient is taken, the norm's factor is applied to the results, which costs no extra
    pass over memory. The gradient of that form would cost several passes, so elsewhere x is
    normalised first.

    Args:
      maps: the affine maps.
      x: the activations, `[..., channels]`.

    Returns:
      The output of each map, `[..., features]`.
    """
    if gradients.is_differentiated():
        normed = rms_norm(x)
        return [project(normed) for project in maps]
    scale = inverse_rms(x)
    results = (dot(x, kernel) * scale + (0 if bias is None else bias) for kernel, bias in maps)
    return [result.astype(x.dtype) for result in results]


class ScalarEmbedder(nn.Module):
    """Embeds scalars such as times: 128 cosines and 128 sines, then linear, SiLU, linear.

    Attributes:
      features: the width of the embedding.
      std: the standard deviation of the initial kernels.
      starts_at_zero: whether the last kernel, and so the embedding, is initialised to zero.
    """

    features: int
    std: float = 0.02
    starts_at_zero: bool = False

    @nn.compact
    def __call__(self, value: Array) -> Array:
        """Embeds one scalar for each row.

        Args:
          value: the scalars, `[B]`.

        Returns:
          The embeddings, `[B, features]`.
        """
        chex.assert_rank(value, 1)
        angles = value[:, None] * 10000 ** (-np.arange(128, dtype=np.float32) / 128)
        init = nn.initializers.normal(self.std)
        h = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        h = nn.silu(Linear(self.features, kernel_init=init, name="hidden")(h))
        last_init = ZEROS if self.starts_at_zero else init
        return Linear(self.features, kernel_init=last_init, name="out")(h)


def in_halves(channels: Array, heads: int) -> Array:
    """Reorders each head's channels, so that a pair (2i, 2i + 1) becomes (i, i + n/2).

    Queries and keys meet only in a dot product, which does not depend on the order.

    Args:
      channels: an array `[..., heads * n]`.
      heads: the number of attention heads.

    Returns:
      The reordered array, with the shape of `channels`.
    """
    pairs = channels.reshape(*channels.shape[:-1], heads, -1, 2)
    return pairs.swapaxes(-1, -2).reshape(channels.shape)


def rotate(
    x: Array, positions: np.ndarray, gain: Array | None = None, *, at: Array | None = None
) -> Array:
    """Applies the rotary position embedding to `gain * x`, pairing channel i with i + n/2.

    Exchanging the halves is one pass over x on an accelerator. A CPU does not vectorise that, and
    is faster at slicing and joining them.

    Args:
      x: queries or keys, `[B, S, heads, n]`.
      positions: the position of each token of the sequence, `[S]`.
      gain: the factor of each channel, `[n]`, or None.
      at: a scalar index into `positions`. If it is given, x is that one token, `[B, 1, heads, n]`.

    Returns:
      The rotated array in float32, with the shape of `x`.
    """
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 10000.0 ** (-np.arange(half) / half)
    turns: Tree = np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    cos, sin = turns if at is None else jnp.asarray(turns)[:, at, None]
    gain = jnp.ones(2 * half) if gain is None else gain
    if chips.on_cpu():
        a, b = jnp.split(x * gain, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
    halves, gain = x.reshape(*x.shape[:-1], 2, half), gain.reshape(2, half)
    cos, sin = cos[..., None, :], sin[..., None, :] * np.array([[-1], [1]], np.float32)
    return (halves * (gain * cos) + jnp.flip(halves, -2) * (gain[::-1] * sin)).reshape(x.shape)


def check_heads(stage: str, width: int, heads: int) -> None:
    """Checks that each head has an even number of channels, as `rotate` needs.

    Args:
      stage: the name of the training stage, for the error message.
      width: the width of the hidden states.
      heads: the number of attention heads.

    Raises:
      UserError: if `width` is not a multiple of `2 * heads`.
    """
    if width % (2 * heads):
        raise UserError(f"{stage}.network.width must be a multiple of twice the {heads} heads")


def check_length(required: int, length: int, reason: str) -> None:
    """Checks that a row has as many positions as a network has parameters for.

    Args:
      required: the network's number of positions, or 0 if it takes any number.
      length: the length of the row.
      reason: the setting that fixes the length, for the error message.

    Raises:
      UserError: if the two differ.
    """
    if required not in (0, length):
        raise UserError(f"{reason}, so rows must have {required} tokens; got {length}")


def block_flops(tokens: int, width: int, mlp_weights: int, *, mixes: bool = False) -> float:
    """Counts the FLOPs of the matrix products in one transformer block's forward pass.

    Args:
      tokens: the sequence length.
      width: the width of the hidden states.
      mlp_weights: the number of entries in the MLP's kernels.
      mixes: whether the block has a `PositionMixer`, which halves the work outside the MLP.

    Returns:
      The FLOPs for one row.
    """
    return 2.0 * tokens * ((1 if mixes else 2) * (2 * width**2 + tokens * width) + mlp_weights)


def split_heads(x: Array, heads: int) -> Array:
    """Splits the last axis into attention heads.

    Args:
      x: an array `[B, S, heads * n]`.
      heads: the number of attention heads.

    Returns:
      The same values as `[B, S, heads, n]`.
    """
    return x.reshape(*x.shape[:2], heads, -1)
