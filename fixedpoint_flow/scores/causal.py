"""Any causal language model as a judge, through PyTorch and transformers, on the CPU."""

import functools
import importlib.util
from collections.abc import Sequence

import numpy as np

from fixedpoint_flow.core.types import Tree
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.networks import pretrained
from fixedpoint_flow.support import hub
from fixedpoint_flow.support.errors import INSTALL_TORCH, UserError, brief


class CausalModel:
    """A `Judge` that runs any causal language model in float32, loading it on first use.

    Args:
      name: the model's name on the Hub, or its folder.

    Raises:
      UserError: if the model is not a causal language model, or PyTorch is not installed.
    """

    knows_end = True

    def __init__(self, name: str):
        settings = pretrained.read_settings(name)
        if not any(
            kind.endswith(("CausalLM", "LMHeadModel"))
            for kind in settings.get("architectures") or ["CausalLM"]
        ):
            raise UserError(f"the judge {name} is no causal language model")
        if importlib.util.find_spec("torch") is None:
            raise UserError(f"the judge {name} needs PyTorch: {INSTALL_TORCH}")
        self.name, self.tokenizer = name, Tokenizer.load(name)
        self._start = self.tokenizer.start
        positions = settings.get("max_position_embeddings") or settings.get("n_positions") or 2**31
        self.context: int = min(1024, positions - len(self._start))

    @property
    def content(self) -> str:
        return hub.content(self.name) + self.tokenizer.content

    @functools.cached_property
    def _model(self) -> Tree:
        from transformers import AutoModelForCausalLM

        options = {"dtype": "float32", "use_safetensors": True, "trust_remote_code": False}
        name, revision = hub.place(self.name)
        try:
            return AutoModelForCausalLM.from_pretrained(name, revision=revision, **options).eval()
        except Exception as error:  # The library raises many unrelated types.
            raise UserError(f"cannot load the judge {self.name}: {brief(error)}") from error

    def read(
        self, rows: Sequence[Sequence[int]], *, likelihood: bool = True
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        import torch

        nll, states, first = [], [], len(self._start)
        for row in rows:
            tokens = torch.tensor([*self._start, *row])
            with torch.inference_mode():
                found = self._model(tokens[None], output_hidden_states=True, use_cache=False)
            logits, targets = found.logits[0, first:-1], tokens[first + 1 :]
            nll.append(torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item())
            states.append(found.hidden_states[-1][0].numpy())
        return np.array(nll), states
