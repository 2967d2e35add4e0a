"""A GPT-2 with random parameters, for checks and benchmarks that must download nothing."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import traverse_util

from fixedpoint_flow.networks import gpt2, pretrained
from fixedpoint_flow.networks.architecture import BLOCKS


def write_gpt2(network: gpt2.GPT2, folder: Path, std: float = 0.02) -> None:
    """Writes a GPT-2 with random parameters in the Hub's layout, without a tokenizer.

    Both `pretrained.load` and the transformers library can load the folder.

    Args:
      network: the architecture.
      folder: where to write `config.json` and `model.safetensors`. It is created if it is missing.
      std: the standard deviation of the parameters, around 1 for the norms' scales and otherwise
        around 0.
    """
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "model_type": "gpt2",
        "vocab_size": network.vocab_size,
        "n_positions": network.context,
        "n_layer": network.depth,
        "n_embd": network.width,
        "n_head": network.heads,
        "bos_token_id": network.vocab_size - 1,
        "eos_token_id": network.vocab_size - 1,
    }
    (folder / "config.json").write_text(json.dumps(settings), encoding="utf-8")
    random = np.random.default_rng(0)
    tensors: dict[str, np.ndarray] = {}
    for path, leaf in traverse_util.flatten_dict(pretrained.abstract(network).params).items():
        shape = leaf.shape[1:] if path[0] == BLOCKS else leaf.shape
        weight = std * random.standard_normal(shape, np.float32) + (path[-1] == "scale")
        tensors |= dict.fromkeys(network.hub_names(path), weight)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
