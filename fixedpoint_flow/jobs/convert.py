"""The modes that turn one stored form into another: `prepare`, `import`, `export`, `share`."""

import json
from pathlib import Path

from fixedpoint_flow import files
from fixedpoint_flow.data import store as stores
from fixedpoint_flow.data.documents import Reading
from fixedpoint_flow.data.tokenizer import GPT2


def prepare(
    source: str,
    output: str,
    column: str = "text",
    unit: str = "line",
    separator: str = "",
    tokenizer: str = GPT2,
    end_token: str = "",
    target_column: str = "",
) -> None:
    """Tokenises text into a new store, and prints the store's index."""
    files.require_vacant(Path(output))
    reading = Reading(
        column=column,
        unit=unit,
        separator=separator,
        tokenizer=tokenizer,
        end_token=end_token,
        target_column=target_column,
    )
    print(json.dumps(stores.prepare(stores.fetched(source, reading), Path(output)).index))


def import_run(checkpoint: str, kind: str, run: str, length: int | None = None) -> None:
    """Makes a new run folder from an official checkpoint, and prints its path."""
    from fixedpoint_flow.runs import conversion  # JAX would add to the memory of `prepare`.
    from fixedpoint_flow.runs.run import save_run

    files.require_vacant(Path(run))
    print(
        save_run(conversion.import_checkpoint(checkpoint, kind=kind, length=length), Path(run)).path
    )


def export_run(run: str, output: str) -> None:
    """Writes a run as an official checkpoint, and prints its path."""
    from fixedpoint_flow.runs import conversion
    from fixedpoint_flow.runs.run import load_run

    conversion.export_checkpoint(load_run(run), Path(output))
    print(output)


def share(run: str, output: str, config: str = "", rounded: bool = False) -> None:
    """Writes a run for inference alone, with a model card, and prints the new folder."""
    from fixedpoint_flow.jobs import runtime
    from fixedpoint_flow.runs.run import load_run
    from fixedpoint_flow.studies import sharing

    files.require_vacant(Path(output))
    runtime.start()
    loaded = load_run(run, config=config)
    sharing.share(sharing.rounded(loaded) if rounded else loaded, Path(output))
    print(output)
