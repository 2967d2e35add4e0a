"""Every number in `tests/reference`, through `import_checkpoint`, to 1e-4."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from conftest import ROOT

import fixedpoint_flow as fpf
from fixedpoint_flow.models.base import Model, count_params
from fixedpoint_flow.models.elf import ELF
from fixedpoint_flow.networks import pretrained
from fixedpoint_flow.objectives import cdeq, decoder, flow_map, rows, self_conditioned
from fixedpoint_flow.scores.judge import DEFAULT, load_judge
from fixedpoint_flow.scores.scoring import Scorer

FOLDER = ROOT / "tests" / "reference"
CASES = dict(np.load(FOLDER / "cases.npz"))
KEY = jax.random.key(0)
KINDS = ("teacher", "elf_star", "offline", "online")


def case(prefix, first=None):
    """The arrays under a prefix. Our losses take the rows marked `first` before the others."""
    found = {k.split("/")[1]: v for k, v in CASES.items() if k.startswith(f"{prefix}/")}
    found |= {"x1": CASES["data/x1"]}
    if first is None:
        return found
    order = np.argsort(found[first] == 0, kind="stable")
    return {name: value[order] if value.ndim else value for name, value in found.items()}


IN = case("in")
COND = {"guidance": IN["w"]}


@functools.cache
def model(kind):
    return fpf.import_checkpoint(FOLDER / f"{kind}.safetensors", kind=kind).model


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


def check_loss(kind, values, loss):
    both = jax.jit(jax.value_and_grad(lambda params: loss(model(kind).replace(params=params))[0]))
    value, gradient = both(model(kind).params)
    close([value, optax.tree.norm(gradient)], [values["loss"], values["grad_norm"]])


def test_denoisers():
    x, t, z = IN["x"], IN["t"], IN["z"]
    close(jax.jit(model("teacher").denoise)(x, t, z, COND), CASES["teacher/denoise"])
    star = jax.jit(model("elf_star").denoise)
    close(star(x, t, z, COND | {"phase": IN["phase"]}), CASES["elf_star/denoise"])
    close(star(x, t, 0 * z, COND), CASES["elf_star/fixed_point"])


@pytest.mark.parametrize("kind", ["offline", "online"])
def test_two_time_denoisers(kind):
    close(jax.jit(model(kind).two_time)(IN["x"], IN["s"], IN["t"], COND), CASES[f"{kind}/delta"])


@pytest.mark.parametrize("kind", KINDS)
def test_decoders(kind):
    close(jax.jit(model(kind).decode)(IN["x"], COND), CASES[f"{kind}/logits"])


@pytest.mark.parametrize("name", ["picard", "anderson"])
def test_iterates(name):
    teacher = model("teacher")  # Loaded under a trace, it would leave tracers in the cache.
    solution = fpf.fixed_point(
        lambda z: teacher.denoise(IN["x"], IN["t"], z, COND),
        0 * IN["x"],
        max_evals=6,
        solver=getattr(fpf, name)(),
        record=lambda z: z,
    )
    close(solution.trace, CASES[f"{name}/iterates"])


@pytest.mark.parametrize("name", sorted({k.split("/")[0] for k in CASES if "sample_" in k}))
def test_samplers(name):
    kind = next(kind for kind in KINDS if name.startswith(f"sample_{kind}"))
    values, network = case(name), model(kind)
    grid, cond = values["times"], {"guidance": jnp.full(len(IN["x"]), values["w"])}
    fresh = jnp.asarray(values["fresh"][: len(grid) - 2]) if "fresh" in values else None
    options = {"noise_scale": 2.0, "cond": cond, "fresh": fresh}
    if kind in ("offline", "online"):
        options["renoise"] = float(values["gamma"])
        sample = fpf.sample_flow_map(KEY, network.two_time, IN["x"], grid, **options)
    else:
        options |= {"churn": float(values["gamma"]), "warm_start": kind == "teacher"}
        sample = fpf.sample_flow(KEY, network.denoise, IN["x"], grid, **options)
    close(sample.x, values["latent"])
    tokens = jax.jit(Model.likeliest)(network, sample.x, cond)
    np.testing.assert_array_equal(tokens, values["tokens"])


@pytest.mark.slow
def test_teacher_loss():
    v = case("loss_teacher", first="self_cond")
    draw, count = rows.Noising(v["t"], 2 * v["eps"], {"guidance": v["w"]}), v["self_cond"].sum()
    check_loss(
        "teacher", v, lambda m: self_conditioned.evaluate(m.denoise, v["x1"], draw, int(count))
    )


def test_decoder_loss():
    v = case("loss_decoder")
    batch = {"x1": v["x1"], "tokens": CASES["data/tokens"]}
    draw = decoder.Draw(v["lam"].reshape(batch["tokens"].shape), 5 * v["eps"], {"guidance": v["w"]})
    check_loss("teacher", v, lambda m: decoder.evaluate(m.readout, batch, draw))


@pytest.mark.slow
def test_cdeq_loss():
    v, teacher = case("loss_cdeq"), model("teacher").denoise
    draw = cdeq.Draw(rows.Noising(v["t"], 2 * v["eps"], {"guidance": v["w"]}), v["j"], v["snap"])
    check_loss(
        "elf_star", v, lambda m: cdeq.evaluate(m.denoise, teacher, v["x1"], draw, max_evals=8)
    )


@pytest.mark.parametrize(
    "kind, parent, calls", [("online", "teacher", 8), ("offline", "elf_star", 1)]
)
def test_flow_map_losses(kind, parent, calls):
    v = case(f"loss_{kind}", first="diagonal")
    draw = flow_map.Draw(rows.Noising(v["s"], 2 * v["eps"], {"guidance": v["w"]}), v["u"], v["t"])
    given = model(parent).denoise, v["x1"], draw, int(v["diagonal"].sum())
    check_loss(kind, v, lambda m: flow_map.evaluate(m.two_time, *given, max_evals=calls))


def test_langflow():
    v = np.load(FOLDER / "langflow" / "cases.npz")
    network = fpf.import_checkpoint(FOLDER / "langflow", kind="langflow").model
    close(jax.jit(network.classify)(v["x"], v["t"], v["z"]).logits(), v["logits"])
    close(jax.jit(network.denoise)(v["x"], v["t"], v["z"]), v["denoise"])
    plan = network.plan_flow(v["sample_start"], 8, None)
    x = fpf.sample_flow(KEY, *plan, noise_scale=1.0).x
    np.testing.assert_array_equal(network.decode(x).argmax(-1), v["sample_tokens"])


def test_elf_b_has_the_papers_parameter_count():
    elf_b = ELF.build({}, {})
    assert count_params(elf_b.abstract_params()) == 156_524_625


@pytest.mark.slow
def test_judge():
    stored = json.loads((FOLDER / "judge.json").read_text(encoding="utf-8"))
    texts, expected, judge = stored["texts"], stored["judges"][DEFAULT], load_judge(DEFAULT)
    for protocol, name in [("paper", "gppl_paper"), ("text", "gppl_text_only")]:
        scores = Scorer(judge, protocol).score(texts)
        close([scores["gppl"], scores["entropy"]], [expected[name], expected["entropy"]])
    hidden = jax.jit(pretrained.Pretrained.hidden)(
        pretrained.load(DEFAULT), np.array(judge.tokenizer.encode(texts[:1]))
    )
    close(hidden[0, -1, :8], expected["first_text_last_token_hidden_first_8"])
