"""The pretrained encoders against transformers, and the latents that they give to a prompt."""

import json

import jax
import numpy as np
import pytest
from conftest import UNWATCHED, as_flags, cli

import fixedpoint_flow as fpf
from fixedpoint_flow.data import markov
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.networks import pretrained, t5
from fixedpoint_flow.spaces.base import PAPER_MEAN, PAPER_STD
from fixedpoint_flow.spaces.contextual import Contextual, HiddenStates, require_same_tokens
from fixedpoint_flow.spaces.table import EmbeddingTable
from fixedpoint_flow.tasks.masks import Prompter, gap
from fixedpoint_flow.training import losses
from fixedpoint_flow.training.building import Networks

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZE = markov.tokenizer().size
BERT = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
T5 = dict(d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=3)
TINY = {
    "bert": ("BertForMaskedLM", BERT | dict(initializer_range=0.3)),
    "roberta": ("RobertaModel", BERT | dict(initializer_range=0.3, hidden_act="gelu_new")),
    "t5": ("T5EncoderModel", T5),
    "flan": ("T5ForConditionalGeneration", T5 | dict(feed_forward_proj="gated-gelu")),
}


def saved(name, folder):
    """Writes a tiny model with random parameters, and returns its encoder in PyTorch."""
    kind, sizes = getattr(transformers, TINY[name][0]), TINY[name][1]
    torch.manual_seed(0)
    model = kind(kind.config_class(vocab_size=SIZE, **sizes)).eval()
    model.save_pretrained(folder)
    return model.encoder if "d_model" in sizes else model.base_model


def assert_same_states(ours, theirs, tokens, is_real):
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens), attention_mask=torch.tensor(is_real).long())[0]
    found = jax.jit(pretrained.Pretrained.hidden)(ours, tokens, is_real[:, None])
    np.testing.assert_allclose(found[is_real], expected.numpy()[is_real], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_a_folder_gives_the_states_and_embeddings_of_transformers(name, tmp_path):
    theirs, ours = saved(name, tmp_path), pretrained.load(str(tmp_path))
    tokens = np.random.default_rng(0).integers(2, SIZE, (2, 150))
    assert_same_states(ours, theirs, tokens, np.arange(150) < np.array([[150], [90]]))
    everything = np.ones((2, 1, 150), bool)
    np.testing.assert_allclose(ours.hidden(tokens), ours.hidden(tokens, everything), atol=1e-5)
    embeddings = theirs.get_input_embeddings().weight.detach().numpy()
    np.testing.assert_array_equal(pretrained.input_embeddings(str(tmp_path)), embeddings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google-t5/t5-small", "distilbert/distilroberta-base", "google-bert/bert-base-cased"]
)
def test_real_weights_give_the_states_of_transformers_with_padding(name):
    texts = ["The state of our union is strong, and it grows stronger every year.", "So it is."]
    rows = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="np"
    )
    theirs = transformers.AutoModel.from_pretrained(name).eval()
    theirs = theirs.encoder if theirs.config.is_encoder_decoder else theirs
    assert_same_states(pretrained.load(name), theirs, rows["input_ids"], rows["attention_mask"] > 0)
    require_same_tokens("latents", name, Tokenizer.load(name))
    with pytest.raises(ValueError, match=f"set data.tokenizer={name}"):
        require_same_tokens("latents", name, markov.tokenizer())


@pytest.mark.parametrize("sizes", [(32, 128), (16, 64), (64, 256)])
def test_distances_fall_into_the_buckets_of_transformers(sizes):
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = torch.arange(300) - torch.arange(300)[:, None]
    expected = T5Attention._relative_position_bucket(offsets, True, *sizes)
    np.testing.assert_array_equal(t5.distance_buckets(300, *sizes), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["roberta", "t5"])
@pytest.mark.parametrize("reuse", [1, 2])
def test_the_prompt_of_a_batch_depends_on_its_known_tokens_alone(name, reuse, tmp_path):
    saved(name, tmp_path)
    encoder = HiddenStates(pretrained.load(str(tmp_path)), 0.0, 1.0, np.arange(SIZE))
    networks = Networks(None, None, encoder, {}, Prompter((gap,), share=1.0, drop=0.0))
    ids = np.random.default_rng(0).integers(2, SIZE, (4, 12))
    _, batch = losses._batch(jax.random.key(0), networks, ids, reuse)
    known = np.asarray(batch["known"])
    others = np.where(known, batch["tokens"], 0)
    np.testing.assert_allclose(encoder(others, known)[known], batch["prompt"][known], atol=1e-5)
    assert np.abs(encoder(others) - encoder(batch["tokens"]))[known].max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name, kind", [("t5", Contextual.name), ("bert", EmbeddingTable.name)])
def test_a_teacher_trains_on_an_encoder_and_fills_a_gap(name, kind, tmp_path):
    saved(name, tmp_path / "encoder")
    latents = f"teacher.latents.kind={kind}", f"teacher.latents.encoder={tmp_path / 'encoder'}"
    latents += ("teacher.network.decoder=head",) * (kind == Contextual.name)
    flags = as_flags("stages=teacher", "teacher.steps=2", "eval.num_samples=2", *latents)
    folder = cli("--config=prompted:smoke", f"--workdir={tmp_path}", UNWATCHED, *flags).folder
    run = fpf.load_run(folder)
    start, end = (markov.tokenizer().decode([row])[0] for row in ([3, 4], [5]))
    tokens = fpf.generate(jax.random.key(0), run, 2, prompt=start, suffix=end, num_steps=2)
    assert run.model.latent_dim == (16 if run.space.reads_context else 8)
    assert (tokens[:, :2] == [3, 4]).all() and (tokens[:, -1] == 5).all()


@pytest.mark.parametrize(
    "settings, fault",
    [
        ({"model_type": "llama"}, "is a llama model; the supported types are gpt2, bert"),
        ({"model_type": "bert", "is_decoder": True}, "is a decoder"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative_key"),
        ({"model_type": "t5", "feed_forward_proj": "gated-mish"}, "gated-mish"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(settings, fault, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=fault):
        pretrained.architecture(str(tmp_path))


def test_the_scale_of_the_papers_latents_is_refused_for_another_kind_of_encoder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5", "vocab_size": SIZE}))
    space = Contextual(encoder=str(tmp_path), mean=PAPER_MEAN, std=PAPER_STD)
    with pytest.raises(ValueError, match="are those of openai-community/gpt2-large"):
        space.check("teacher.latents", markov.tokenizer(), 16)
