"""`--mode=sample`: texts from a run, as JSON lines."""

import json
from pathlib import Path

import jax

from fixedpoint_flow import files
from fixedpoint_flow.errors import UserError
from fixedpoint_flow.jobs import runtime
from fixedpoint_flow.runs.generation import generate
from fixedpoint_flow.runs.run import load_run


def sample(
    run: str,
    num_samples: int = 8,
    seed: int = 0,
    output: str = "",
    num_steps: int | None = None,
    guidance: float | None = None,
    temperature: float | None = None,
    churn: float | None = None,
    renoise: float | None = None,
    max_evals: int | None = None,
    solver: str | None = None,
    tol: float | None = None,
    length: int | None = None,
    batch_size: int | None = None,
) -> None:
    """Prints the samples, or writes them to `output`."""
    if output and Path(output).is_dir():
        raise UserError(f"{output} is a folder; --output names a file")
    runtime.start()
    loaded = load_run(run)
    tokens = generate(
        jax.random.key(seed),
        loaded,
        num_samples,
        num_steps=num_steps,
        guidance=guidance,
        temperature=temperature,
        churn=churn,
        renoise=renoise,
        max_evals=max_evals,
        solver=solver,
        tol=tol,
        length=length,
        batch_size=batch_size,
    )
    pairs = zip(loaded.texts(tokens), tokens.tolist(), strict=True)
    lines = "".join(json.dumps({"text": text, "tokens": row}) + "\n" for text, row in pairs)
    if output:
        files.write_text(Path(output), lines)
    else:
        print(lines, end="")
