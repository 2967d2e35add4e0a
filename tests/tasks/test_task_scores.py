"""A task's scores, their intervals, and the verdict that rests on them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from rouge_score import rouge_scorer
from scipy import stats

from fixedpoint_flow.evaluation import task_comparison
from fixedpoint_flow.evaluation.task_comparison import Estimate
from fixedpoint_flow.scores import of_task
from fixedpoint_flow.scores.distance import sampling_margin
from fixedpoint_flow.tasks import base as tasks
from fixedpoint_flow.tasks import overlap
from fixedpoint_flow.tasks.exam import Questions


def scores(samples, references, language=""):
    questions = Questions(
        list(map(str, range(len(samples)))), references, [r[0] for r in references]
    )
    functions = tasks.resolve("pairs").scores(questions.real, language)
    found = of_task.measure(functions, questions, samples, with_error=False)
    return {name: getattr(own, "value", own) for name, own in found.items()}


def test_the_scores_of_known_answers():
    true = ["the cats sat on the mat.", "One two three four"]
    samples = ["The cat sat on the mat.", "One two three four"]
    found = scores(samples, [[text] for text in true])
    assert found["exact_match"] == 50
    assert found["bleu"] == pytest.approx(100 * (9 / 11 * 7 / 9 * 5 / 7 * 3 / 5) ** 0.25)
    usual = rouge_scorer.RougeScorer(["rouge2"], use_stemmer=True)
    each = [usual.score(*pair)["rouge2"].fmeasure for pair in zip(true, samples, strict=True)]
    assert found["rouge2"] == pytest.approx(100 * np.mean(each))


@pytest.mark.parametrize(
    "text, tokenizer",
    [("鸭子正在睡觉。", "zh"), ("ねこがねている", "char"), ("Она уже давно спит", "13a")],
)
def test_the_scores_agree_in_any_script(text, tokenizer):
    found = scores([text], [[text, "x"]])
    assert f"tok:{tokenizer}" in found["bleu_signature"] and "case:mixed" in found["bleu_signature"]
    assert [v for v in found.values() if not isinstance(v, str)] == pytest.approx([100] * 6)
    assert scores([text[-1]], [[text]])["exact_match"] == 0


@pytest.mark.slow
def test_bleu_and_chrf_are_those_of_the_sacrebleu_command(tmp_path):
    references = [
        ["The soup is hot today.", "Today we serve\nhot soup."],
        ["We brew the tea dark."],
    ]
    samples = ["Today we serve hot\nsoup", "We brew the Tea rather dark."]
    files = {f"ref{n}": own for n, own in enumerate(overlap.reference_files(references))}
    for name, texts in (files | {"own": list(map(overlap.one_line, samples))}).items():
        (tmp_path / name).write_text("".join(f"{text}\n" for text in texts))
    command = [
        sys.executable,
        "-m",
        "sacrebleu",
        *files,
        "-i",
        "own",
        "-m",
        "bleu",
        "chrf",
        "-w",
        "6",
    ]
    theirs = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)
    found = scores(samples, references)
    for name, own in zip(("bleu", "chrf"), theirs, strict=True):
        assert found[name] == pytest.approx(own["score"], abs=1e-5)
        assert found[f"{name}_signature"] == own["signature"]


def measured(function, prompts, samples):
    return of_task.measure([function], Questions(prompts, [[]] * len(prompts), prompts), samples)


def test_a_score_of_each_sample_and_one_of_them_all_have_students_interval():
    values = np.random.RandomState(0).normal(size=16)

    def function(prompts, samples, references):
        each = list(map(float, samples))
        return {"each": each, "all": np.mean(each), "share": [v > 0 for v in each], "note": "v1"}

    found = measured(function, [""] * 16, list(map(str, values)))
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    for name in ("each", "all"):
        assert found[name].value == pytest.approx(values.mean())
        assert sampling_margin(found[name].replicates) == pytest.approx((high - low) / 2)
    assert found["share"].value == 100 * np.mean(values > 0) and found["note"] == "v1"


def test_zeros_among_bools_are_false_and_a_score_must_always_be_there():
    def function(prompts, samples, references):
        some = {"longest": max(map(len, samples))} if "x" in samples else {}
        return {"right": [len(sample) and sample == "y" for sample in samples]} | some

    assert measured(function, [*"abcd"], ["y", "y", "y", ""])["right"].value == 75
    with pytest.raises(ValueError, match="longest is missing"):
        measured(function, [*"abcd"], [*"yyyx"])


def test_a_repeated_source_does_not_narrow_an_interval():
    def function(prompts, samples, references):
        return {"right": [sample == "y" for sample in samples]}

    once, often = (measured(function, [*"abcd"] * n, [*"yyny"] * n)["right"] for n in (1, 50))
    assert once.floor == often.floor == 75
    np.testing.assert_allclose(once.replicates, often.replicates)


@pytest.mark.parametrize(
    "result, words",
    [
        ([True], "a dict of scores"),
        ({"a": [1]}, "each of the 2"),
        ({"a": np.nan}, "not finite"),
        ({"a b": 1}, "name is"),
    ],
)
def test_a_faulty_result_is_named(result, words):
    with pytest.raises(ValueError, match=words):
        measured(lambda *_: result, ["a", "b"], ["a", "b"])


def estimate(*seeds, **more):
    return Estimate(np.array(seeds, float), np.zeros(16), 0.1, **more)


@pytest.mark.parametrize(
    "own, baseline, verdict",
    [
        (estimate(90), estimate(75), "not distinguishable"),
        (estimate(90), estimate(60), "better"),
        (estimate(90, 91, 89), estimate(85, 84, 86), "better"),
        (estimate(90, 90, 90), estimate(89, 89, 89), "not distinguishable"),
        (estimate(-9, -9.1, -8.9), estimate(-5, -5.1, -4.9), "worse"),
        (estimate(90, weights=("a",)), estimate(88, weights=("a",)), "better"),
        (estimate(90, faults=("collapse",)), estimate(20), "mixed"),
        (estimate(90, passes=8), estimate(20, passes=1), "mixed"),
        (estimate(0), estimate(0), "not distinguishable"),
    ],
)
def test_the_verdict(own, baseline, verdict):
    assert task_comparison.against(own, baseline)["verdict"] == verdict


@pytest.mark.parametrize("seeds", [1, 2, 3])
def test_settings_that_differ_only_by_seed_seldom_have_a_winner(seeds):
    drawn = np.random.RandomState(seeds).normal(60, 5, (400, 2, seeds))
    found = [task_comparison.against(estimate(*a), estimate(*b))["verdict"] for a, b in drawn]
    assert found.count("not distinguishable") >= 0.92 * len(found)
