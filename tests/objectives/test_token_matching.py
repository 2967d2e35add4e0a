"""Token matching's loss against its closed form, and the student that it trains."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core.pinning import prompt_of
from fixedpoint_flow.core.readout import Readout
from fixedpoint_flow.objectives.token_matching import token_dmd_loss

OWN, DATA, EVIDENCE = np.random.RandomState(0).normal(size=(3, 1, 2, 4)).astype(np.float32)
TOKENS = jnp.array([[0, 3]])


def logits(values):
    return Readout(jnp.asarray(values), jnp.eye(4))


def gradient(teacher, critic, **options):
    return jax.grad(
        lambda own: token_dmd_loss(logits(own), TOKENS, logits(teacher), logits(critic), **options)
    )(OWN)


class ReverseKl(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_with_independent_tokens_it_is_the_exact_gradient_at_any_noise(self):
        """The exact denoisers of independent tokens add the same evidence to their own logits."""

        def divergence(own):
            ours, theirs = jax.nn.log_softmax(own), jax.nn.log_softmax(DATA)
            return (jnp.exp(ours) * (ours - theirs)).sum(axis=-1).mean()

        for strength in (0.0, 1.0, 20.0):
            found = self.variant(gradient)(DATA + strength * EVIDENCE, OWN + strength * EVIDENCE)
            np.testing.assert_allclose(found, jax.grad(divergence)(OWN), atol=1e-5)


def test_a_critic_that_agrees_with_the_teacher_gives_no_gradient():
    np.testing.assert_allclose(gradient(DATA, DATA + 3), 0, atol=1e-6)


def test_a_prompt_gets_no_gradient():
    found = gradient(DATA, OWN, cond=prompt_of(TOKENS, jnp.array([[True, False]])))
    np.testing.assert_array_equal(found[0, 0], 0)
    np.testing.assert_allclose(found[0, 1], gradient(DATA, OWN)[0, 1], atol=1e-7)


def test_a_difference_past_the_limit_counts_as_the_limit():
    far = np.eye(4, dtype=np.float32)[1]
    np.testing.assert_allclose(
        gradient(DATA, DATA + 50 * far), gradient(DATA, DATA + 5 * far), atol=1e-5
    )
