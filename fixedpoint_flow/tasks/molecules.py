"""The task of writing molecules as SMILES, which RDKit reads and checks."""

import functools
from collections.abc import Mapping, Sequence
from types import ModuleType

import numpy as np
from scipy import stats

from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks.base import ScoreFunction
from fixedpoint_flow.tasks.examples import WholeExamples

TOKENIZER = r"regex:\[[^\]]*\]|Br|Cl|."
"""A token is a bracketed atom, a halogen of two letters, or one character."""

_PROPERTIES = ("HeavyAtomCount", "RingCount", "MolWt", "MolLogP", "TPSA")
_CACHED = 2**18


@functools.cache
def _rdkit() -> tuple[ModuleType, ModuleType]:
    """Returns RDKit's modules `Chem` and `Descriptors`."""
    try:
        from rdkit import Chem, rdBase
        from rdkit.Chem import Descriptors
    except ImportError as error:
        raise UserError(
            "molecules need RDKit: pip install '.[chem]', or give ./run.sh EXTRAS=chem"
        ) from error
    rdBase.DisableLog("rdApp.*")  # It would print several lines for each invalid sample.
    return Chem, Descriptors


@functools.lru_cache(_CACHED)
def canonical_smiles(text: str) -> str:
    """Rewrites a molecule in RDKit's canonical SMILES.

    Args:
      text: any text.

    Returns:
      The canonical SMILES; empty if the text is not a valid molecule.
    """
    chem, _ = _rdkit()
    molecule = chem.MolFromSmiles(text)
    return str(chem.MolToSmiles(molecule)) if molecule else ""


@functools.lru_cache(_CACHED)
def _properties(smiles: str) -> list[float]:
    chem, descriptors = _rdkit()
    molecule = chem.MolFromSmiles(smiles)
    # The last digits depend on the order of the atoms, and would tell equal values apart.
    return [round(getattr(descriptors, name)(molecule), 6) for name in _PROPERTIES]


def property_distance(molecules: Sequence[str], references: Sequence[str]) -> float:
    """Compares two sets of molecules by five properties.

    The properties are the numbers of heavy atoms and of rings, the weight, logP and the polar
    surface area. Each gives a Kolmogorov-Smirnov distance: the largest gap between its two
    cumulative distributions.

    Args:
      molecules: valid SMILES.
      references: valid SMILES.

    Returns:
      The mean of the five distances, from 0 to 1. It is 1 if a set is empty.
    """
    if not (molecules and references):
        return 1.0
    sides = (np.array([_properties(smiles) for smiles in side]) for side in (molecules, references))
    with np.errstate(all="ignore"):  # The p-value, which is not used, fails on a single molecule.
        return float(stats.ks_2samp(*sides, method="asymp").statistic.mean())


def molecule_scores(
    prompts: list[str], samples: list[str], references: list[list[str]]
) -> Mapping[str, object]:
    """Scores samples by their validity, and by how like the held-out molecules the valid ones are.

    Args:
      prompts: empty texts, which are not read.
      samples: what the model wrote.
      references: for each sample, all the held-out molecules.

    Returns:
      `valid` for each sample, the `property_distance` in percent, and `faithful`. That is the
      percentage of valid samples times `1 - distance`, so easy molecules alone cannot score well.
    """
    valid = [bool(canonical_smiles(sample)) for sample in samples]
    sides = ([text for text in side if canonical_smiles(text)] for side in (samples, references[0]))
    distance = property_distance(*sides)
    return {
        "faithful": 100 * float(np.mean(valid)) * (1 - distance),
        "valid": valid,
        "property_distance": 100 * distance,
    }


class Molecules(WholeExamples):
    """The task whose rows hold one molecule each, rewritten in canonical SMILES."""

    name = "molecules"
    ranked_by = "faithful"
    distances = ("property_distance",)
    standardise = staticmethod(canonical_smiles)

    def scores(self, references: Sequence[str], language: str) -> list[ScoreFunction]:
        return [molecule_scores]
