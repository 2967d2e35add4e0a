"""The modes that turn one stored form into another: `prepare`, `import`, `export`, `share`."""

import json
from pathlib import Path

from fixedpoint_flow.data import preparing, sources
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.tokenizer import GPT2
from fixedpoint_flow.support import files
from fixedpoint_flow.support.errors import UserError


def prepare(
    source: str,
    output: str,
    column: str = "text",
    unit: str = "line",
    separator: str = "",
    tokenizer: str = GPT2,
    end_token: str = "",
    target_column: str = "",
    target_source: str = "",
) -> None:
    """Tokenises text into a new store, and prints the store's index.

    Args:
      source: the text.
      output: the new store's folder.
      column: the field that holds the text.
      unit: what a document of a text file is: line, paragraph or file.
      separator: the text between documents.
      tokenizer: a Hub model, a folder, "characters", `bpe:COUNT` or `regex:PATTERN`.
      end_token: the token that ends a document, if not the tokenizer's own.
      target_column: for pairs, the field that holds the target.
      target_source: for pairs in parallel files, the file of the targets.
    """
    files.require_vacant(Path(output))
    reading = Reading(
        column=column,
        unit=unit,
        separator=separator,
        tokenizer=tokenizer,
        end_token=end_token,
        target_column=target_column,
        target_source=target_source,
    )
    names = ("column", "unit", *(("target_column", "separator") if target_source else ()))
    chosen = [name for name in names if getattr(reading, name) != getattr(Reading, name)]
    sources.resolve(source, reading).refuse_unused(chosen, "--")
    print(json.dumps(preparing.prepare(sources.fetched(source, reading), Path(output)).index))


def import_run(checkpoint: str, kind: str, run: str, length: int | None = None) -> None:
    """Makes a new run folder from an official checkpoint, and prints its path.

    Args:
      checkpoint: a file, here or on the Hub.
      kind: the checkpoint's method.
      run: the new folder.
      length: the number of tokens in a sample.
    """
    from fixedpoint_flow.interop import conversion  # JAX would add to the memory of `prepare`.
    from fixedpoint_flow.runs.storage import save_run

    files.require_vacant(Path(run))
    print(
        save_run(conversion.import_checkpoint(checkpoint, kind=kind, length=length), Path(run)).path
    )


def export_run(run: str, output: str) -> None:
    """Writes a run as an official checkpoint, and prints its path.

    Args:
      run: the run.
      output: the file to write.
    """
    from fixedpoint_flow.interop import conversion
    from fixedpoint_flow.runs.storage import load_run

    conversion.export_checkpoint(load_run(run), Path(output))
    print(output)


def share(
    run: str, output: str, config: str = "", trust_code: bool = False, rounded: bool = False
) -> None:
    """Writes a run for inference alone, with a model card, and prints the new folder.

    Args:
      run: the run.
      output: the new folder.
      config: the experiment file that has a run's own code.
      trust_code: whether to run the copy of its code that a run keeps.
      rounded: whether to round the parameters to the precision of bfloat16.
    """
    from fixedpoint_flow.hardware import runtime
    from fixedpoint_flow.reports import sharing
    from fixedpoint_flow.runs import own_source, places, storage
    from fixedpoint_flow.runs.code import Offered

    files.require_vacant(Path(output))
    runtime.start()
    offered, source = Offered.in_file(config), None
    loaded = storage.open_for_sampling(places.locate(run), offered, trust_code)
    assert loaded.path
    if loaded.own_sampler:
        raise UserError(
            f"a shared run samples by its method's sampler, and {config} gives it another; leave "
            "--config out, or make that sampler part of a Method"
        )
    if loaded.metadata.code and config:
        source = own_source.collect(offered.settings, config)
    elif loaded.metadata.code and not (source := own_source.read(loaded.path)):
        raise UserError(
            f"{run} keeps no copy of its code; pass {loaded.metadata.code['file']} as --config"
        )
    sharing.share(sharing.rounded(loaded) if rounded else loaded, Path(output), source)
    print(output)
