"""The spaces that no setting chooses, since they come with a network or with an imported file."""

from fixedpoint_flow.spaces.base import Space


class Learned(Space):
    """A table that is among the network's own parameters, as LangFlow's is."""

    name = "learned"
    is_chosen = False


class Tokens(Space):
    """No latents: the model's state is the tokens themselves."""

    name = "none"
    is_chosen = False


class Unknown(Space):
    """The latents of an imported file that names none. A stage that uses the run supplies them."""

    name = "unknown"
    is_chosen = False
    is_known = False
