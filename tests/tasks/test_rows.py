"""Rows of whole examples and of aligned cells, their held-out parts, and their prompts."""

import hypothesis
import jax
import numpy as np
import pytest
from conftest import cli
from hypothesis import strategies as st

import fixedpoint_flow as fpf
from fixedpoint_flow.data import preparing
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.tasks import base as tasks
from fixedpoint_flow.tasks import masks
from fixedpoint_flow.tasks.corpus import Corpus
from fixedpoint_flow.tasks.exam import Exam

NUMBERS = [str(7**n % 100_003)[: 1 + n % 5] for n in range(60)]
PUZZLES = [(f"{a}.{b}_", f"{a}{b}{b}{a}") for a in "1234" for b in "1234"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    cache = tmp_path_factory.mktemp("stores")

    def store(examples):
        reading = Reading(tokenizer="characters", is_held_out=True)
        return preparing.obtain(lambda: examples, cache, reading)

    def made(examples, packing, length, split="auto", drop_long=False, **files):
        own = {part: store(texts) for part, texts in files.items()}
        task = tasks.resolve(packing)
        return Corpus(store(examples), length, task, split, files=own, drop_long=drop_long)

    return made


def texts_of(corpus, rows):
    return corpus.store.tokenizer.decode(rows.read(np.arange(rows.count)))


def prompting(corpus):
    vocabulary = Vocabulary(corpus.vocabulary(), lambda: corpus.store.tokenizer)
    return corpus.task.prompting(vocabulary, corpus.length, ("source",))


def test_each_row_is_one_whole_example_and_duplicates_fall_on_one_side(corpus):
    found = corpus(NUMBERS, "examples", 5)
    parts = [texts_of(found, rows) for rows in (found.train, *found.held_out.values())]
    assert all(parts) and sorted(sum(parts, [])) == sorted(NUMBERS)
    assert sum(len(set(part)) for part in parts) == len(set(NUMBERS))
    row, end = found.train.read(np.array(0)), found.store.tokenizer.end
    assert (row[len(parts[0][0]) :] == end).all()


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    st.lists(st.integers(1, 12), min_size=3, max_size=9), st.sampled_from(["auto", "end"])
)
def test_no_source_lies_on_both_sides_however_few_there_are(corpus, repeats, split):
    pairs = [
        (f"source {s}", f"target {n}") for s, count in enumerate(repeats) for n in range(count)
    ]
    exam = Exam.of(found := corpus([*pairs, ("last", "one")], "pairs", 20, split))
    trained = {text.split("\n")[0] for text in texts_of(found, found.train)}
    validation, test = (set(exam.questions(part, 999).prompts) for part in found.held_out)
    assert trained and validation and test and not trained & (validation | test)
    assert split == "end" or not validation & test


def test_one_source_cannot_be_split(corpus):
    with pytest.raises(ValueError, match="only 1 different source"):
        corpus([("name one", target) for target in "abcdefg"], "pairs", 16)


def test_a_question_has_all_the_targets_of_its_source_and_a_file_is_asked_whole(corpus):
    test = [("soup", "hot"), ("tea", "strong!"), ("soup", "warm"), ("soup", "hot")]
    found = corpus(PUZZLES, "pairs", 10, test=test)
    questions = Exam.of(found).questions("test", 2)
    assert questions.prompts == [source for source, _ in test]
    assert questions.references == [["hot", "warm"], ["strong!"], ["hot", "warm"], ["hot", "warm"]]
    assert found.identity()["split"] == "hash" and found.held_out["test"].count == 3
    assert np.array_equal(found.vocabulary(), corpus(PUZZLES, "pairs", 10).vocabulary())


def test_with_both_files_all_of_the_source_is_trained_on(corpus):
    files = dict(validation=["1234" * 9], test=["x" * 30])
    for packing in ("examples", "windows"):
        found = corpus(NUMBERS, packing, 5, "none", **files)
        assert len(found.split.train) == len(found.store.tokens)
    assert set(found.texts(3, "test")) == {"xxxxx"}


def test_long_examples_are_counted_with_their_lines_and_the_length_that_holds_them(tmp_path):
    rows = ["source\ttarget", "", *(f"a{n}\tb" for n in range(40))]
    rows[9], rows[30] = "a" * 15 + "\tbb", "a" * 20 + "\tbbb"
    (file := tmp_path / "a.tsv").write_text("\n".join(rows))
    flags = f"--config.data.source={file}", "--config.data.tokenizer=characters"
    outcome = cli("--config=pairs:smoke", f"--workdir={tmp_path}", *flags)
    assert outcome.is_refusal("2 of the 40", "a.tsv, line 10, line 31)", "data.length of 25")


def test_dropped_examples_leave_training_and_stay_in_the_scores(corpus):
    found = corpus(NUMBERS, "examples", 4, drop_long=True)
    assert max(map(len, texts_of(found, found.train))) == 4
    held_out = [Exam.of(found).questions(part, 1).references[0] for part in found.held_out]
    assert max(map(len, sum(held_out, []))) == 5


def test_an_aligned_row_is_the_target_with_the_sources_cells_given(corpus):
    found = corpus(PUZZLES, "aligned", 4)
    assert set(texts_of(found, found.train)) < {target for _, target in PUZZLES}
    assert (found.train.given(np.arange(5)) == [True, False, True, False]).all()
    assert found.store.tokenizer.decode([found.vocabulary()]) == ["1234"]
    rules = prompting(found)
    canvas = rules.lay_out([rules.ends("_4.2", "", 4)], 4)
    assert canvas.known.tolist() == [[False, True, False, True]]
    assert canvas.ids[canvas.known].tolist() == [3, 1]
    for prompt, words in [("1.2", "has 3 cells"), ("1.x2", "has 'x'")]:
        with pytest.raises(ValueError, match=words):
            rules.ends(prompt, "", 4)


@pytest.mark.parametrize(
    "pair, words",
    [
        (("1.2", "1221"), "different lengths"),
        (("1021", "1221"), "is not blank"),
        (("1..1", "1.21"), "blank in"),
    ],
)
def test_a_pair_that_does_not_line_up_is_refused(corpus, pair, words):
    with pytest.raises(ValueError, match=rf"1 of the 17 .*{words}.*\(example 17\)"):
        corpus([*PUZZLES, pair], "aligned", 4)


def test_an_example_ends_at_its_first_end_of_text_after_what_is_known(corpus):
    rules = prompting(corpus(NUMBERS, "examples", 5))
    end, known = rules.vocabulary.end, np.array([[0, 0, 0, 0, 0], [0, 0, 1, 0, 0]], bool)
    ids = np.array([[1, end, 2, end, 3]] * 2)
    assert rules.finished(ids, known).tolist() == [[1, *[end] * 4], [1, end, 2, end, end]]
    with pytest.raises(ValueError, match="number of tokens"):
        rules.ends("1___2", "", 5)
    assert (rules.mask_for("1___{1}2", ""), rules.mask_for("1____2", "")) == ("gap", "prefix")


def test_the_mask_gaps_hides_from_one_to_three_spans():
    known = np.asarray(masks.gaps(jax.random.key(0), np.zeros((500, 32), int)))
    assert set(np.diff(known, prepend=True, append=True).sum(axis=1) // 2) == {1, 2, 3}


@pytest.mark.slow
def test_every_gap_of_a_prompt_is_filled_and_the_rest_stays_as_typed():
    run, prompts = (
        fpf.load_run("sotu"),
        ["We must ___ the people and ___ the Congress", "Our ___{2} is", "We"],
    )
    shared, sized, plain = fpf.generate_texts(jax.random.key(0), run, 3, prompt=prompts, length=16)
    assert shared["text"] == "We must {} the people and {} the Congress".format(*shared["gaps"])
    assert all(shared["gaps"]) and shared["written"] == "" and shared["passes"] == 4
    words = run.tokenizer.pieces(shared["tokens"])
    assert words[7:10] == [" the", " people", " and"] and words[14:] == [" the", " Congress"]
    assert sized["text"] == f"Our {sized['gaps'][0]} is{sized['written']}" and sized["written"]
    assert run.tokenizer.pieces(sized["tokens"])[3] == " is" and "gaps" not in plain
    with pytest.raises(ValueError, match="with its gaps takes 42"):
        fpf.generate(jax.random.key(0), run, 1, prompt="We ___{40} it")
