"""Times `--mode=prepare` on 100 MB and 1 GB of text, beside the bare tokenizer.

  python benchmarks/prepare.py [--megabytes=100,1000]

The text is the State of the Union addresses, repeated. It prints a JSON object for each size.
"""

import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from absl import app, flags

from fixedpoint_flow.data import sotu, tokenizer
from fixedpoint_flow.support import hub

_MEGABYTES = flags.DEFINE_list("megabytes", ["100", "1000"], "The sizes of the text.")
_BARE_BATCH, _BARE_BATCHES = 4096, 20


def _bare_rate(paragraphs: list[str], megabytes: int) -> float:
    """Tokens a second for texts already in memory, with the tokens counted and dropped."""
    bare = tokenizers.Tokenizer.from_file(str(hub.model_file(tokenizer.GPT2, tokenizer.FILENAME)))
    stream, count, start = itertools.cycle(paragraphs), 0, time.perf_counter()
    for _ in range(min(megabytes, _BARE_BATCHES)):
        count += sum(map(len, bare.encode_batch_fast(list(itertools.islice(stream, _BARE_BATCH)))))
    return count / (time.perf_counter() - start)


def _prepare(paragraphs: list[str], megabytes: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        with (text := Path(folder, "text.txt")).open("wb") as file:
            lines = itertools.cycle(f"{paragraph}\n".encode() for paragraph in paragraphs)
            while file.tell() < megabytes * 10**6:
                file.write(next(lines))
        command = [sys.executable, "-m", "fixedpoint_flow.main", "--mode=prepare"]
        start = time.perf_counter()
        index = subprocess.check_output([*command, f"--source={text}", f"--output={folder}/store"])
        seconds = time.perf_counter() - start
    return {
        "megabytes": megabytes,
        "seconds": round(seconds, 1),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9, 2),
        "tokens_per_second": round(json.loads(index)["tokens"] / seconds),
    }


def main(argv: Sequence[str]) -> None:
    paragraphs = list(sotu.paragraphs())
    for megabytes in sorted(map(int, _MEGABYTES.value)):
        line, bare = _prepare(paragraphs, megabytes), _bare_rate(paragraphs, megabytes)
        line |= {"bare_tokens_per_second": round(bare)}
        print(json.dumps(line | {"share": round(line["tokens_per_second"] / bare, 2)}), flush=True)


if __name__ == "__main__":
    app.run(main)
