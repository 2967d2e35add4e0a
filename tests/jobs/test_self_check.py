"""`--mode=check`."""

import jax
import pytest
from conftest import cli, finish, spawn

from fixedpoint_flow.jobs import self_check
from fixedpoint_flow.networks import attention


@pytest.mark.slow
def test_the_check_passes_here_with_no_download():
    """With a method of each network, and a student. The others differ in losses and samplers."""
    kinds = "teacher", "online", "langflow", "autoregressive"
    program = (
        "import sys; from fixedpoint_flow import main; from fixedpoint_flow.jobs import self_check;"
        f"self_check.METHODS = {{kind: self_check.METHODS[kind] for kind in {kinds}}};"
        "self_check._STEPS = 8; sys.exit(main.main(sys.argv))"
    )
    outcome = finish(spawn("--mode=check", program=("-c", program), HF_HUB_OFFLINE="1"))
    assert outcome.status == 0, outcome.out + outcome.err
    assert f"jax {jax.__version__}" in outcome.out and outcome.out.count(" ok ") == 13


def test_the_check_reports_a_wrong_kernel_and_a_crash(monkeypatch):
    def unmasked(q, k, v, causal):
        return attention.reference(q, k, v, False)

    def checks(workdir):
        yield from self_check._attention_checks(1e-3)
        yield self_check.Check("division", "", 1, lambda: 1 / 0)

    monkeypatch.setattr(attention, "choose", lambda *_: unmasked)
    monkeypatch.setattr(self_check, "_checks", checks)
    outcome = cli("--mode=check")
    assert outcome.status == 1 and "ZeroDivisionError" in outcome.out
    assert "attention unmasked, 1024 tokens, causal; division" in outcome.err
