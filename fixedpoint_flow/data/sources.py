"""What `data.source` can name, resolved to a stream of documents."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fixedpoint_flow.data import (
    documents,
    folders,
    formats,
    generated,
    markov,
    sotu,
    sudoku,
    tables,
    trained_tokenizers,
)
from fixedpoint_flow.data.documents import Part, Reading
from fixedpoint_flow.data.generated import Generator
from fixedpoint_flow.data.tokenizer import Tokenizer
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError, brief
from fixedpoint_flow.support.options import Json

_SOTU: dict[str, Callable[[], Iterable[str]]] = {
    "sotu": sotu.paragraphs,
    "sotu-common": sotu.common_passages,
    "sotu-3k": lambda: sotu.common_passages(3072),
}
_COLUMNS = {"column", "target_column"}
_TABLE_RULES = 2
"""The version of the rules for reading tables. Increase it to retire their cached stores."""

_trained: dict[str, Tokenizer] = {}


@dataclasses.dataclass(frozen=True)
class Source:
    """Describes a corpus that has been found but not read.

    Attributes:
      name: the source, as the user wrote it.
      stamp: a JSON value that changes whenever the corpus may have changed.
      documents: starts a new stream of the documents' parts.
      tokenizer: returns the tokenizer for the corpus.
      reads: the fields of `Reading` that have an effect on this corpus.
      fetch: downloads what is missing. That changes the stamp, so resolve the name again
        afterwards.
      is_remote: whether the corpus is named as a data set that may need a download.
      has_pairs: whether the documents alternate between a source and its target.
      places: gives the file and line of each example, where it has any.
      recipe: how the tokenizer is trained on the corpus; empty for a tokenizer that exists.
      is_held_out: as in `Reading`.
    """

    name: str
    stamp: list[object]
    documents: Callable[[], Iterator[Part]]
    tokenizer: Callable[[], Tokenizer]
    reads: set[str]
    fetch: Callable[[], None] = lambda: None
    is_remote: bool = False
    has_pairs: bool = False
    places: Callable[[], Iterable[str]] = tuple
    recipe: tuple[str, ...] = ()
    is_held_out: bool = False

    def refuse_unused(self, chosen: Iterable[str], prefix: str) -> None:
        """Refuses a setting that would have no effect on this corpus.

        Args:
          chosen: the fields of `Reading` that the user has set.
          prefix: text that precedes a field's name in the error message, such as "--".

        Raises:
          UserError: if a chosen field is not in `reads`.
        """
        for name in chosen:
            if name not in self.reads:
                raise UserError(f"{prefix}{name} would have no effect on {self.name}. Leave it out")


def _file_stamps(paths: Iterable[Path]) -> list[object]:
    stats = ((file, file.stat()) for file in paths)
    return [(str(f.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats]


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Both data set libraries raise many unrelated types.
        raise UserError(f"cannot read {name}: {brief(error)}") from error


def _numbered(records: Callable[[], Iterable[Json]], name: str) -> Iterator[tuple[str, Json]]:
    with _reading(name):
        for number, record in enumerate(records(), 1):
            yield f"{name}, record {number}", dict(record)


def _tfds_folder() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()


def _tfds_records(name: str) -> Iterable[Json]:
    import tensorflow_datasets as tfds

    records: Iterable[Json]
    if Path(name).is_dir():
        records = tfds.builder_from_directory(name).as_data_source(split="train")
    else:
        records = tfds.data_source(
            name, split="train", data_dir=str(_tfds_folder()), download=False
        )
    return records


def _fetch_tfds(name: str) -> None:
    import tensorflow_datasets as tfds

    with _reading(f"tfds:{name}"), contextlib.redirect_stdout(sys.stderr):
        # The library's own search stops at the first builder that it cannot import, before these.
        importlib.import_module("tensorflow_datasets.text")
        try:
            builder = tfds.builder(name, data_dir=str(_tfds_folder()))
            if not builder.is_prepared():
                builder.download_and_prepare(file_format="array_record")
        except ImportError as error:  # Many builders need TensorFlow or Apache Beam.
            raise UserError(
                f"preparing tfds:{name} needs another package ({brief(error)}); pip install it, or "
                "prepare the data set elsewhere with --file_format=array_record and give its folder"
            ) from error


def _hub_records(name: str) -> Iterable[Json]:
    try:
        import datasets
    except ImportError as error:
        raise UserError("Hugging Face data sets need the extra: pip install '.[hf]'") from error
    path, _, subset = name.partition(":")
    records: Iterable[Json] = datasets.load_dataset(
        path, subset or None, split="train", streaming=True
    )
    return records


def _local_stamp(folder: Path) -> list[object]:
    return _file_stamps(sorted(f for f in folder.rglob("*") if f.is_file()))


def tokenizer_of(reading: Reading) -> Tokenizer:
    """Loads the tokenizer that the settings name.

    Args:
      reading: the settings, of which `tokenizer` and `end_token` are used.

    Returns:
      The tokenizer.
    """
    if isinstance(reading.tokenizer, Tokenizer):
        return reading.tokenizer
    if reading.tokenizer == markov.NAME:
        return markov.tokenizer()
    if trained_tokenizers.is_recipe(reading.tokenizer):
        raise UserError(f"{reading.tokenizer} is trained on a text, so it cannot be named here")
    return Tokenizer.load(reading.tokenizer, reading.end_token)


def resolve(name: str | Generator, reading: Reading) -> Source:
    """Finds a corpus without tokenising or downloading it.

    Args:
      name: a file, folder, glob, data set or function, as `data.source` names it.
      reading: how the source becomes tokens.

    Returns:
      The corpus.

    Raises:
      UserError: if no file matches, or pairs are asked of a source without two columns.
    """
    if not isinstance(name, str):
        return _generated(name, reading)
    if sudoku.is_source(name):
        return _puzzles(name, reading)
    if reading.target_source:
        return _parallel(name, reading)
    found = _resolve(name, reading)
    if reading.target_column and (
        "target_column" not in found.reads
        or reading.column.lower() == reading.target_column.lower()
    ):
        raise UserError(
            f"pairs need two columns: {name} must be a table, JSON, parquet or a data set. Number "
            "the columns of a table with no header from 0, or give a file as target_source"
        )
    return found


def fetched(name: str | Generator, reading: Reading) -> Source:
    """Finds a corpus, and downloads and prepares it if it is a missing `tfds:` data set.

    Args:
      name: a file, folder, glob or data set, as `data.source` names it.
      reading: how the source becomes tokens.

    Returns:
      The corpus, with the stamp that it has after the download.
    """
    resolve(name, reading).fetch()
    return resolve(name, reading)


def _source(
    name: str,
    stamp: object,
    read: Callable[[], Iterator[Part]],
    reads: set[str],
    reading: Reading,
    has_pairs: bool,
) -> Source:
    """Completes a source with its tokenizer, and with the settings that its tokens depend on."""
    stamps = [stamp, reading.columns or reading.column, reading.unit]
    if has_pairs:
        stamps.append({"target": reading.target_column, "texts": True})
    elif reading.separator:
        stamps.append(reading.separator)
    if reading.strips and not has_pairs:
        stamps.append({"strips": True})
    if reading.standardise:
        stamps.append({"standardise": reading.standardise.__name__})
        read = functools.partial(documents.standardised, name, read, reading.standardise)
    is_trained = trained_tokenizers.is_recipe(reading.tokenizer)
    recipe = (str(reading.tokenizer), reading.end_token) if is_trained else ()

    @functools.cache
    def tokenizer() -> Tokenizer:
        if not recipe:
            return tokenizer_of(reading)
        if (key := files.fingerprint([stamps, recipe])) not in _trained:
            texts = functools.partial(_texts, read)
            _trained[key] = trained_tokenizers.train(recipe[0], texts, reading.end_token)
        return _trained[key]

    reads = reads | {"tokenizer", "end_token"} | (set() if has_pairs else {"separator"})
    known = Source(name, stamps, read, tokenizer, reads, has_pairs=has_pairs, recipe=recipe)
    return dataclasses.replace(known, is_held_out=reading.is_held_out)


def _texts(read: Callable[[], Iterator[Part]]) -> Iterator[str]:
    return (text for text, _ in read())


def _generated(generator: Generator, reading: Reading) -> Source:
    found = generated.collect(generator)

    def read() -> Iterator[Part]:
        if found.has_pairs:
            return documents.in_pairs(found.records)
        return documents.of_records(found.records, dataclasses.replace(reading, target_column=""))

    source = _source(
        generated.name_of(generator), found.digest, read, set(), reading, found.has_pairs
    )
    return dataclasses.replace(source, places=lambda: documents.places(found.records))


def _puzzles(name: str, reading: Reading) -> Source:
    def read() -> Iterator[Part]:
        return documents.in_pairs(formats.Record(name, list(pair)) for pair in sudoku.pairs(name))

    return _source(name, name, read, set(), reading, has_pairs=True)


def _parallel(name: str, reading: Reading) -> Source:
    paths = [Path(file).expanduser() for file in (name, reading.target_source)]
    for path in paths:
        if not (path.is_file() and documents.is_plain(path, formats.Column())):
            raise UserError(f"parallel files are two text files, and {path} is not one")
    if paths[0].samefile(paths[1]):
        raise UserError(f"{name} is given as both the sources and the targets")
    pairs = functools.partial(documents.parallel, *paths)
    stamp, reads = _file_stamps(paths), {"target_source"}
    source = _source(name, stamp, lambda: documents.in_pairs(pairs()), reads, reading, True)
    return dataclasses.replace(source, places=lambda: documents.places(pairs()))


def _resolve(name: str, reading: Reading) -> Source:
    def source(stamp: object, read: Callable[[], Iterator[Part]], reads: set[str]) -> Source:
        return _source(name, stamp, read, reads, reading, bool(reading.target_column))

    def of_texts(stamp: object, texts: Callable[[], Iterable[str]]) -> Source:
        return source(stamp, lambda: documents.of_texts(texts(), reading.separator), set())

    def data_set(records: Callable[[str], Iterable[Json]], path: str, folder: Path) -> Source:
        def rows() -> Iterator[formats.Record]:
            return formats.of_objects(_numbered(lambda: records(path), name), reading.fields)

        stamp = [name, _local_stamp(folder)]
        found = source(stamp, lambda: documents.of_records(rows(), reading), _COLUMNS)
        return dataclasses.replace(found, places=lambda: documents.places(rows()))

    if not name:
        raise UserError("name the text to train on: --config.data.source=PATH_OR_NAME")
    if name == markov.NAME:
        walks = of_texts(name, markov.documents)
        return dataclasses.replace(
            walks,
            tokenizer=markov.tokenizer,
            recipe=(),
            reads={"tokenizer"} if reading.tokenizer == name else set(),
        )
    if name in _SOTU:
        return of_texts([name, importlib.metadata.version("sotu")], _SOTU[name])
    if name.startswith("hf:"):
        return dataclasses.replace(data_set(_hub_records, name[3:], Path(name[3:])), is_remote=True)
    path = name.removeprefix("tfds:")
    if (Path(path) / "dataset_info.json").is_file():
        return data_set(_tfds_records, path, Path(path))
    prepared = _tfds_folder() / path.partition(":")[0]
    if path != name or (not Path(name).exists() and prepared.is_dir()):
        found = data_set(_tfds_records, path, prepared)
        return dataclasses.replace(found, fetch=lambda: _fetch_tfds(path), is_remote=True)
    chosen, skipped = folders.find_files(name, reading.fields)

    def read() -> Iterator[Part]:
        folders.report(name, chosen, skipped)
        return documents.read(chosen, reading)

    plain = [documents.is_plain(file, reading.field) for file in chosen]
    reads = {"unit"} if all(plain) else {"unit", "column"} if any(plain) else _COLUMNS
    stamp = _file_stamps(chosen)
    if reading.target_column or any(formats.suffix(file) in tables.SUFFIXES for file in chosen):
        stamp.append(_TABLE_RULES)
    places = functools.partial(documents.places_in, chosen, reading)
    return dataclasses.replace(source(stamp, read, reads), places=places)
