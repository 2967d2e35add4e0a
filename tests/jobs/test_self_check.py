"""`--mode=check`."""

import jax
import pytest
from conftest import cli, finish, spawn

from fixedpoint_flow.jobs import self_check
from fixedpoint_flow.networks import attention


@pytest.mark.slow
def test_the_check_passes_here_with_no_download():
    """With a method of each network, and a student. The others differ in losses and samplers."""
    flags = "--mode=check", "--kind=online,langflow,autoregressive"
    program = (
        "import sys; from fixedpoint_flow import main; from fixedpoint_flow.jobs import self_check;"
        "self_check._STEPS = 8; sys.exit(main.main(sys.argv))"
    )
    outcome = finish(spawn(*flags, program=("-c", program), HF_HUB_OFFLINE="1"))
    assert outcome.status == 0, outcome.out + outcome.err
    assert f"jax {jax.__version__}" in outcome.out and outcome.out.count(" ok ") == 13


def test_the_check_reports_a_wrong_kernel_and_a_crash(monkeypatch):
    def unmasked(q, k, v, causal):
        return attention.reference(q, k, v, False)

    def checks(workdir, kinds):
        yield from self_check._attention_checks(1e-3)
        yield self_check.Check("division", "", 1, lambda: 1 / 0)

    monkeypatch.setattr(attention, "choose", lambda *_: unmasked)
    monkeypatch.setattr(self_check, "_checks", checks)
    outcome = cli("--mode=check")
    assert outcome.status == 1 and "ZeroDivisionError" in outcome.out
    assert "attention unmasked, 1024 tokens, causal; division" in outcome.err


def test_a_method_is_checked_after_its_teachers(tmp_path):
    order = self_check._experiment(tmp_path, ["mdlm_di4c", "offline"]).experiment.order
    assert order == ("teacher", "mdlm", "sdtt", "mdlm_di4c", "elf_star", "offline")
    tokens = self_check._experiment(tmp_path, ["token_matching"]).experiment
    assert tokens.stages[tokens.stages["token_matching"].parent].network["decoder"] == "posterior"
    assert cli("--mode=check", "--kind=online,elf").is_refusal("--kind", "elf_star")
