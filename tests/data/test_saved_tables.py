"""Tables of pairs as people and spreadsheets save them: read rightly, or refused with the cause."""

import csv
import io
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixedpoint_flow.data import sources
from fixedpoint_flow.data.documents import Reading

PLAIN = [("One bird", "Un oiseau"), ("Two owls", "Deux hiboux"), ("No fox", "Pas de renard")]
ACROSS = [('"It rains.', "Il pleut."), ("We stay.", "On reste."), ('Go home."', "Rentre.")]
SPOKEN = [('"Stop," he said.', "« Halte », dit-il."), ('"Why?"', '"Pourquoi ?"'), *PLAIN]
AWKWARD = [('Say "no"', "Dis, non"), ("Two\nlines", "Deux;\tlignes"), *PLAIN]
COMMAS = [("Yes, now", "Oui, vite"), ("No, later", "Non"), *PLAIN]


def read(path):
    reading = Reading(column="source", target_column="target")
    texts = [text for text, _ in sources.resolve(str(path), reading).documents()]
    return list(zip(texts[::2], texts[1::2], strict=True))


def joined(pairs, delimiter="\t"):
    return "".join(delimiter.join(pair) + "\n" for pair in [("source", "target"), *pairs])


def saved(pairs, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows([("source", "target"), *pairs])
    return file.getvalue()


def written(folder, name, text):
    (file := Path(folder, name)).write_bytes(text.encode())
    return file


@pytest.mark.parametrize(
    "name, text, pairs",
    [
        ("a quotation across rows.tsv", joined(ACROSS), ACROSS),
        ("speech.tsv", joined(SPOKEN), SPOKEN),
        ("a whole cell in quotes.tsv", joined(SPOKEN[1:]), SPOKEN[1:]),
        ("pandas.tsv", saved(AWKWARD, delimiter="\t"), AWKWARD),
        ("all in quotes.tsv", saved(SPOKEN, delimiter="\t", quoting=csv.QUOTE_ALL), SPOKEN),
        ("excel.tsv", joined([[f'"{c}"' if "," in c else c for c in p] for p in COMMAS]), COMMAS),
        ("excel.csv", "\ufeff" + saved(AWKWARD + ACROSS, delimiter=";"), AWKWARD + ACROSS),
        ("title.csv", "Source,A phrase book\n\n" + saved(PLAIN), PLAIN),
        ("a title with both names.csv", "Source,Target,2026\n,,\n" + saved(PLAIN), PLAIN),
        ("joined.csv", 2 * ("\ufeffMy pairs,May\n" + saved(PLAIN)), 2 * PLAIN),
        ("pages.csv", "Source,A phrase book\n\n" + 2 * saved(PLAIN), 2 * PLAIN),
        ("swapped.csv", saved(PLAIN[:1]) + "Target,Source\nDeux hiboux,Two owls\n", PLAIN[:2]),
        ("empty rows.csv", saved([PLAIN[0], ("", ""), (" ", ""), PLAIN[1]]) + "\n", PLAIN[:2]),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_table_gives_its_pairs(name, text, pairs, tmp_path):
    assert read(written(tmp_path, name, text)) == pairs


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("a.csv", joined(ACROSS, ","), "line 2 has quotation marks"),
        ("a.tsv", joined([('"Yes, now"', "Oui"), *PLAIN]), "line 2 has quotation marks"),
        ("a.csv", "A title\n\n" + saved([("a\nb", "c"), ("Half", "")]), "line 6 has no target"),
        ("a.jsonl", '{"source": "a", "target": "b"}\n\n{"source": null, "target": "b"}', "line 3"),
        ("a.csv", "Source,Target,May\n" + saved(PLAIN), "lines 1 and 2 .* could both"),
        ("a.csv", "source,targets\na,b\n", "no column 'target'; it has: source, targets"),
        ("a.tsv", 'source\ttarget\tnote\n"Hi\tSalut\nBye"\tAdieu\tok\n', "line 2 has quotation"),
        ("a.csv", "source,target,\nYes, now,Oui\n", "line 2 has 3 field"),
        ("a.csv", "id,source,target\n1,a,b\nsource,target,x\nc,d,e\n", "line 3 is another header"),
    ],
    ids=range(9),
)
def test_a_doubtful_table_is_refused_with_its_line(name, text, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read(written(tmp_path, name, text))


def test_a_pair_comes_from_one_record_of_a_folder(tmp_path):
    written(tmp_path, "a.csv", saved(PLAIN))
    written(tmp_path, "b.csv", "source,note\nAlone,x\n")
    written(tmp_path, "c.csv", "id,target\n1,Seul\n")
    assert read(tmp_path) == PLAIN


WORDS = st.sampled_from(["so", "well,", '"yes"', '"oh', 'no."', "a;b", "é"])
CELLS = st.lists(WORDS, min_size=1, max_size=3).map(" ".join)


@settings(max_examples=300)
@given(
    pairs=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), way=st.sampled_from(",;\t ")
)
def test_no_table_is_silently_misread(pairs, way):
    name, text = "a.tsv", joined(pairs := [*pairs, PLAIN[0]])
    if way != " ":
        name, text = "a.tsv" if way == "\t" else "a.csv", saved(pairs, delimiter=way)
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert read(written(folder, name, text)) == pairs
        except ValueError as error:
            assert way == " " and "quotation marks" in str(error)
