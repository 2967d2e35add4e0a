"""The models that start from a masked language model."""

import shutil

import jax
import numpy as np
import optax
import pytest
import tokenizers

import fixedpoint_flow as fpf
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.models.masked_lm import MASKED_LM_FLOW, MASKED_LM_TOKENS
from fixedpoint_flow.spaces.table import random_table

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

WORDS = ["<s>", "<pad>", "</s>", "<mask>", *"abcdefgh"]
START, END, MASK, SIZE = 0, 2, 3, len(WORDS)
SIZES = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)


def saved(kind, folder, seed=0):
    """Writes a tiny masked model with random parameters and its tokenizer, and returns it."""
    kind = getattr(transformers, f"{kind}ForMaskedLM")
    torch.manual_seed(seed)
    model = kind(kind.config_class(vocab_size=SIZE, initializer_range=0.3, **SIZES)).eval()
    torch.nn.init.normal_(model.get_output_embeddings().bias)
    model.save_pretrained(folder)
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(cls_token="<s>", sep_token="</s>", mask_token="<mask>")
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    fast.save_pretrained(folder)
    return model


def untrained(family, folder, **fields):
    network = dict(base=str(folder), vocab_size=SIZE, latent_dim=4, **fields)
    model = family.build(network, {}, random_table(SIZE, 4))
    model = model.with_base(Vocabulary(np.arange(SIZE), lambda: Tokenizer.load(folder)))
    counted = model.params_from_counts(np.arange(SIZE))
    return model.replace(params=model.fresh_params(jax.random.key(0)) | counted)


def logits_of(theirs, tokens):
    with torch.no_grad():
        return theirs(torch.tensor([[START, *tokens, END]])).logits.numpy()[:, 1:-1]


@pytest.mark.parametrize("kind, rank", [("Bert", 2), ("Roberta", 2), ("Roberta", 0)])
def test_masked_diffusion_is_the_masked_model_with_its_updates_merged(kind, rank, tmp_path):
    theirs, model = saved(kind, tmp_path), untrained(MASKED_LM_TOKENS, tmp_path, rank=rank)
    ours = jax.jit(lambda model: model.logits(np.array([[5, SIZE, 7, SIZE]]), 0.5))
    np.testing.assert_allclose(ours(model), logits_of(theirs, [5, MASK, 7, MASK]), atol=1e-4)

    params = optax.tree.scale(0.2, optax.tree.random_like(jax.random.key(1), model.params))
    for name in model.network.architecture.matrices():
        delta = params[f"{name}.down"] @ params[f"{name}.up"] if rank else params[f"{name}.delta"]
        for block, change in zip(theirs.base_model.encoder.layer, delta, strict=True):
            block.get_submodule(name).weight.data += torch.tensor(np.asarray(change).T)
    expected = logits_of(theirs, [5, MASK, 7, MASK]) + params["bias"][:-1]
    np.testing.assert_allclose(ours(model.replace(params=params)), expected, atol=1e-4)


def test_an_untrained_flow_reads_sure_tokens_as_words_and_the_others_as_masks(tmp_path):
    theirs, model = saved("Roberta", tmp_path), untrained(MASKED_LM_FLOW, tmp_path)
    suggested = model.embed(np.array([[5, 6, 7]])) * np.array([[1], [0], [1]])
    for_table, own = model.trunk(suggested, None, 0.5, 0.5, None)
    logits = for_table @ model.table.T + own[..., 2:] @ model.embedding.T
    expected = logits_of(theirs, [5, MASK, 7])
    np.testing.assert_allclose(logits + model.params["unembed_bias"], expected, atol=1e-3)


def test_runs_store_only_their_updates_and_need_their_own_base(tmp_path):
    saved("Roberta", base := tmp_path / "base")
    words = np.random.default_rng(0).choice(list("abcdefgh"), (200, 12))
    (text := tmp_path / "text.txt").write_text("\n".join(map(" ".join, words)))
    shared = {"data.source": text, "data.tokenizer": base, "compute.watch.times": 0}
    masked = shared | {"stages": ("mdlm",), "mdlm.network.base": base}
    flow = shared | {"stages": ("teacher", "online"), "teacher.network.base": base}
    flow |= {"teacher.latents.encoder": base, "teacher.latents.dim": 4}

    def trained(settings):
        return fpf.train("from_masked_lm:smoke", settings, workdir=tmp_path)

    for run in map(trained, (masked, flow)):
        again = fpf.load_run(run.path)
        assert not again.metadata.code and np.abs(again.model.params["output.dense.up"]).max() > 0
        assert all("word_embeddings" not in name for name in again.model.params)
        samples = (fpf.generate(jax.random.key(0), own, 2, num_steps=2) for own in (run, again))
        np.testing.assert_array_equal(*samples)

    with pytest.raises(ValueError, match=f"set data.tokenizer={base}"):
        trained(masked | {"data.tokenizer": "characters"})
    shutil.rmtree(base)
    saved("Roberta", base, seed=1)
    with pytest.raises(ValueError, match="has changed since"):
        fpf.load_run(run.path)
