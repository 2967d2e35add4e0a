"""The search, on a made-up network whose every pass can be worked out by hand."""

import chex
import jax.numpy as jnp
import numpy as np
import pytest

from fixedpoint_flow.core import pinning
from fixedpoint_flow.core.search import next_guess, search

TABLE = 2 * jnp.eye(3)
COND = pinning.prompt_of(TABLE[jnp.array([[2, 0, 0]])], jnp.array([[True, False, False]]))
EARLY = jnp.array([[[0.4, 0.3, 0.3], [0.5, 0.4, 0.1], [0.5, 0.2, 0.3]]])
STUCK = jnp.array([[[0.4, 0.3, 0.3], [0.98, 0.01, 0.01], [0.8, 0.1, 0.1]]])


def misled(z, cond):
    """Drifts from `EARLY` to `STUCK` in its second call, unless the last cell is pinned to 2."""
    is_rescued = cond["known"][0, 2] & (cond["prompt"][0, 2, 2] > 0)
    usual = jnp.where(z.any(), STUCK, EARLY)
    return jnp.where(is_rescued, jnp.eye(3)[None, jnp.array([0, 1, 2])], usual)


def answer(sample):
    return sample.x.argmax(axis=-1)[0].tolist(), int(sample.num_evals[0])


class Search(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_the_second_guess_is_right_and_ends_the_search(self):
        """It takes five passes, then three with the middle cell pinned to 1, and then one."""
        run = self.variant(lambda cond: search(misled, TABLE, cond, max_passes=16))
        assert answer(run(COND)) == ([2, 1, 2], 5 + 3 + 1)


@pytest.mark.parametrize("passes", [1, 3, 16])
def test_without_guesses_it_uses_its_passes_and_keeps_the_prompt(passes):
    assert answer(search(misled, TABLE, COND, max_passes=passes, patience=0)) == ([2, 0, 0], passes)


def test_it_stops_at_the_first_pass_that_is_sure_enough():
    assert answer(search(misled, TABLE, COND, max_passes=16, sure=0.75)) == ([2, 0, 0], 2)


def test_the_answer_is_that_of_the_surest_pass():
    def fading(z, cond):
        return jnp.where(z.any(), EARLY[..., ::-1], STUCK)

    assert answer(search(fading, TABLE, COND, max_passes=3)) == ([2, 0, 0], 3)


def test_a_probability_that_is_not_a_number_reaches_the_caller():
    assert jnp.isnan(search(lambda z, cond: STUCK * jnp.nan, TABLE, COND, max_passes=4).x).any()


def test_a_guess_is_the_allowed_token_that_lost_most():
    allowed = np.ones((1, 3, 3), bool)
    assert np.argwhere(next_guess(EARLY, STUCK, allowed)).tolist() == [[0, 1, 1]]
    allowed[0, 1, 1] = False
    assert np.argwhere(next_guess(EARLY, STUCK, allowed)).tolist() == [[0, 2, 2]]
    assert not next_guess(EARLY, STUCK, np.zeros_like(allowed)).any()
