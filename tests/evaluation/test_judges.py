"""Judges of other kinds against transformers, and samples as other projects write them."""

import json

import numpy as np
import pytest
from conftest import cli
from test_scores import score, walks
from train_only import pipeline

from fixedpoint_flow.data import markov
from fixedpoint_flow.evaluation.evaluator import Evaluator
from fixedpoint_flow.networks import gpt2, pretrained, untrained

MARK, SIZE = "<|endoftext|>", markov.tokenizer().size
GPT2 = dict(model_type="gpt2", n_layer=2, n_embd=16, n_head=2, n_positions=64)
LLAMA = dict(model_type="llama", num_hidden_layers=1, hidden_size=16, num_attention_heads=2)


def written(file, texts, column="text"):
    file.write_text("".join(json.dumps({"id": 1, column: text}) + "\n" for text in texts))
    return file


@pytest.mark.parametrize(
    "settings",
    [
        GPT2 | dict(activation_function="relu", n_inner=24, scale_attn_weights=False),
        GPT2 | dict(activation_function="gelu", scale_attn_by_inverse_layer_idx=True),
        GPT2 | dict(activation_function="mish", tie_word_embeddings=False),
        LLAMA | dict(intermediate_size=24),
    ],
    ids=["relu in shards", "layer scale", "mish", "llama"],
)
def test_a_judge_gives_the_likelihood_that_transformers_gives(settings, tmp_path):
    torch = pytest.importorskip("torch")
    import transformers

    torch.manual_seed(0)
    common = dict(vocab_size=SIZE, initializer_range=0.5, bos_token_id=0, eos_token_id=0)
    config = transformers.AutoConfig.for_model(**settings, **common)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path, max_shard_size="10KB" if "n_inner" in settings else "1GB")
    assert (tmp_path / "model.safetensors").exists() != ("n_inner" in settings)
    markov.tokenizer().save(tmp_path)
    tokens = torch.tensor(markov.tokenizer().encode(texts := walks(0, 4, 12)))
    found = score(f"--samples={written(tmp_path / 'a.jsonl', texts)}", f"--judge={tmp_path}")
    assert np.log(found["gppl"]) == pytest.approx(
        model(tokens, labels=tokens).loss.item(), abs=1e-4
    )


def test_a_model_that_cannot_be_followed_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT2 | {"activation_function": "mish"}))
    with pytest.raises(ValueError, match="activation_function mish"):
        pretrained.architecture(str(tmp_path))
    (tmp_path / "config.json").write_text('{"architectures": ["BertForMaskedLM"]}')
    samples = written(tmp_path / "a.jsonl", walks(0))
    outcome = cli("--mode=score", f"--samples={samples}", f"--judge={tmp_path}")
    assert outcome.is_refusal("no causal language model")


def test_a_judge_that_is_changed_in_place_scores_again(tmp_path):
    stages = pipeline("teacher:smoke", tmp_path, f"eval.judge={tmp_path}", "eval.num_samples=4")
    markov.tokenizer().save(tmp_path)
    found = []
    for std in (0.1, 1.0):
        untrained.write_gpt2(gpt2.GPT2(SIZE, 32, 1, 8, 2), tmp_path, std)
        evaluator = Evaluator(stages.experiment.eval, stages.corpus, tmp_path / "scores")
        found.append(evaluator.controls[0]["gppl"])
    assert found[1] > 2 * found[0]


def test_samples_score_the_same_with_their_marks(tmp_path):
    texts = walks(0)
    marked = [f"{MARK}{text}{MARK}{MARK}" for text in texts]
    (lines := tmp_path / "lines.txt").write_text("\n".join(marked))
    (stories := tmp_path / "stories.txt").write_text(
        f"\n{MARK}\n".join(texts).replace(" ba", "\nba")
    )
    clean = score(f"--samples={written(tmp_path / 'a.jsonl', texts)}", "--judge=markov")
    for file in (written(tmp_path / "b.jsonl", marked), lines):
        assert score(f"--samples={file}", "--judge=markov") == clean
    assert score(f"--samples={stories}", f"--separator={MARK}", "--judge=markov") == clean
    assert "give --separator" in cli("--mode=score", f"--samples={stories}", "--judge=markov").err


def test_each_text_has_its_own_column_and_the_judges_tokenizer(tmp_path):
    flags = f"--samples={written(tmp_path / 'a.jsonl', walks(0), 'sample')}", "--column=sample"
    flags += (f"--reference={written(tmp_path / 'b.jsonl', walks(1))}", "--judge=markov")
    scores = score(*flags, f"--training={written(tmp_path / 'c.jsonl', walks(0), 'body')}")
    assert scores["copied"] == 1 and scores["data_entropy"] != scores["entropy"]
    assert cli("--mode=score", *flags, "--reference_column=body").is_refusal("no column 'body'")


def test_broken_bytes_are_counted_and_reported(tmp_path):
    untrained.write_gpt2(gpt2.GPT2(SIZE, 32, 1, 8, 2), tmp_path)
    markov.tokenizer().save(tmp_path)
    samples = written(tmp_path / "a.jsonl", [*walks(0, 3, 15), "ba \ufffd be"])
    scores = score(f"--samples={samples}", f"--judge={tmp_path}")
    assert scores["broken"] == 0.25 and any("broken bytes" in w for w in scores["warnings"])
