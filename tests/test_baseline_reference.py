"""Every number that the baselines' own code gave, through `import_checkpoint`, to 1e-4.

BASELINE_REFERENCE may name another folder of the same layout. All sizes come from the files.
"""

import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fixedpoint_flow as fpf
from fixedpoint_flow.core import discrete, gaussian_view
from fixedpoint_flow.core.one_hot import embed_state, sample_one_hot
from fixedpoint_flow.core.readout import cross_entropy
from fixedpoint_flow.objectives import di4c, masked, one_hot, rows, uniform

OURS = Path(__file__).parent / "reference" / "baselines"
FOLDER = Path(os.environ.get("BASELINE_REFERENCE") or OURS)
CASES = dict(np.load(FOLDER / "cases.npz"))
TOKENS, SIZE = CASES["data/tokens"], CASES["net/logits"].shape[-1]
MASKING, UNIFORM = discrete.Masking(SIZE), discrete.Uniform(SIZE)
KEY = jax.random.key(0)


@functools.cache
def model(file, kind):
    return fpf.import_checkpoint(FOLDER / f"{file}.safetensors", kind=kind).model


def case(group):
    prefix = f"{group}/"
    return {k.removeprefix(prefix): jnp.array(v) for k, v in CASES.items() if k.startswith(prefix)}


def check(expected, **found):
    for name, value in found.items():
        value, wanted = np.asarray(value, float), np.asarray(expected[name], float)
        assert value.shape == wanted.shape, name
        assert np.max(np.abs(value - wanted) / np.maximum(1, np.abs(wanted))) <= 1e-4, name


def check_loss(expected, terms, student):
    """`terms(student)` gives `per_token`, or the loss itself."""

    def mean(params):
        each = terms(student.replace(params=params))
        return each.mean(), each

    (loss, each), grads = jax.jit(jax.value_and_grad(mean, has_aux=True))(student.params)
    check(expected, loss=loss, grad_norm=optax.tree.norm(grads))
    if each.ndim:
        check(expected, per_token=each)


def probs(logits):
    return jax.nn.softmax(logits.logits())


def without_key(classify):
    return lambda key, y, c: classify(y, c)


def test_every_group_has_a_test():
    source = Path(__file__).read_text()
    groups = {key.split("/")[0] for key in CASES} - {"data", "config"}
    assert [group for group in groups if f'"{group}"' not in source] == []


def test_the_network():
    c, teacher = case("net"), model("teacher", "duo")
    assert teacher.network.heads == CASES["config/heads"] and teacher.size == SIZE
    check(c, logits=jax.jit(teacher.classify)(c["tokens"], c["c"]).logits())


def test_the_network_with_a_latent():
    c, student = case("di4c_net"), model("di4c", "mdlm_di4c")
    check(c, logits=jax.jit(student.classify)(c["tokens"], c["c"], c["latent"]).logits())


def test_mdlm(monkeypatch):
    c = case("mdlm")
    with monkeypatch.context() as patch:
        patch.setattr(jax.random, "uniform", lambda *_: c["u_time"])
        n = rows.draw_noise_levels(KEY, len(TOKENS))
    check(c, n=n, y=(y := discrete.corrupted(TOKENS, n, c["u"], SIZE - 1)))
    terms = functools.partial(masked.mdlm_terms, process=MASKING, tokens=TOKENS, y=y, n=n)
    check_loss(c, lambda m: terms(m.classify_text), model("teacher", "mdlm"))


@pytest.mark.parametrize("group, process", [("mdlm_step", MASKING), ("duo_step", UNIFORM)])
def test_a_reverse_step(group, process):
    c, teacher = case(group), model("teacher", "duo")
    classify = jax.jit(teacher.classify_text if process is MASKING else teacher.classify)
    law = process.transition(classify(c["y"], process.scalar(c["n"])), c["y"], c["n"], c["m"])
    check(c, posterior=law.probs(), next=law.draw(c["u"]))


def test_mdlms_sampler():
    c, predict = case("mdlm_sample"), without_key(model("teacher", "mdlm").classify_text)
    start = MASKING.noise(KEY, c["tokens"].shape)
    check(
        c,
        tokens=discrete.sample_discrete(KEY, predict, MASKING, start, len(c["u"]), fresh=c["u"]).x,
    )


def test_duos_sampler():
    c, predict = case("duo_sample"), without_key(model("teacher", "duo").classify)
    given = KEY, predict, UNIFORM, c["start"], len(c["u"]) - 1
    plain, greedy = (discrete.sample_discrete(*given, greedy_tail=g, fresh=c["u"]) for g in (0, 1))
    check(c, tokens=plain.x, tokens_greedy=greedy.x)
    assert set(np.concatenate([plain.num_evals, greedy.num_evals])) == {len(c["u"])}


def test_sdtt():
    c, teacher = case("sdtt"), model("teacher", "mdlm").classify_text
    y, start = (
        discrete.corrupted(TOKENS, c["n"], c["u"], SIZE - 1),
        masked.released_level(c["n"], c["step"]),
    )
    target, later = masked.sdtt_target(c["u_step"], jax.jit(teacher), MASKING, y, start, c["step"])
    check(c, y=y, n_first=start, y_next=later, target=probs(target) * (y == SIZE - 1)[..., None])
    loss = functools.partial(masked.masked_divergence, target=target, process=MASKING, y=y)
    check_loss(c, lambda m: loss(m.classify_text(y, 0.0)), model("student", "sdtt"))


def test_duo():
    c = case("duo")
    check(c, y=(y := discrete.corrupted(TOKENS, c["n"], c["u"], c["random_tokens"])))

    def terms(m):
        return uniform.duo_terms(m.classify, TOKENS, uniform.hard(m.embedding, y, c["n"]))

    check_loss(c, terms, model("teacher", "duo"))


def test_duos_curriculum():
    c, teacher = case("curriculum"), model("teacher", "duo")
    level = gaussian_view.level(c["n"], tuple(c["g_range"].tolist()), SIZE, like=SIZE)

    def noisy(m):
        return uniform.soft(c["eps"], m.embedding, TOKENS, level, c["temperature"])

    check(c, a=level.a, da=level.slope, y=noisy(teacher).y)
    check_loss(c, lambda m: uniform.duo_terms(m.classify, TOKENS, noisy(m)), teacher)


def test_dcd():
    c, teacher = case("dcd"), model("teacher", "duo").classify
    levels = uniform.dcd_levels(c["n"], c["step"], SIZE, tuple(c["g_range"].tolist()), like=SIZE)
    is_own = jax.nn.one_hot(TOKENS, SIZE, dtype=bool)
    others = jnp.where(is_own, -jnp.inf, c["eps"])
    race = gaussian_view.Race(others.max(-1) - (c["eps"] * is_own).sum(-1), others.argmax(-1))
    for who, level in zip(("student", "teacher"), levels, strict=True):
        check(c, **{f"a_{who}": level.a, f"y_{who}": race.winner(TOKENS, level.mu)})
    check(c, target=probs(jax.jit(teacher)(c["y_teacher"], -jnp.log(levels[1].a))))
    terms = functools.partial(uniform.dcd_terms, tokens=TOKENS, race=race, levels=levels)
    check_loss(c, lambda m: terms(m.classify, teacher), model("student", "dcd"))


@pytest.mark.slow
@pytest.mark.parametrize("group", ["di4c_low", "di4c_high", "di4c_again"])
def test_di4c(group):
    c, student = case(group), model("di4c", "mdlm_di4c")
    teacher, grid = student if "latent_step" in c else model("teacher", "mdlm"), int(c["grid"])
    y = discrete.corrupted(c["tokens"][None], c["n"] + 1 / grid, c["u"][None], SIZE - 1)[0]
    draw = di4c.Draw(c["n"], y, *(c.get(name, c["latent"]) for name in di4c.Draw._fields[2:]))
    networks = di4c.Networks(None, student.classify_text, teacher.classify_text, teacher is student)
    found = jax.jit(lambda: di4c.targets(c["u_step"], networks, MASKING, draw, grid))()
    given = MASKING, c["tokens"], draw, found, c.get("drawn", found.later), c["threshold"]
    check(
        c, y=y, y_next=found.later, **jax.jit(lambda: di4c.terms(student.classify_text, *given))()
    )
    check_loss(c, lambda m: sum(di4c.terms(m.classify_text, *given).values()), student)


def test_the_clock():
    c = case("clock")
    t, at_full_size = (gaussian_view.time_at(c["tau"], size) for size in (SIZE, 50258))
    check(c, t=t, t_50258=at_full_size, tau=gaussian_view.clock(t, SIZE))


def test_flm():
    c, teacher = case("flm"), model("teacher", "flm")
    t = teacher.quantile(c["tau"])

    def logits(m):
        return m.classify_jump(embed_state(c["eps"], m.embedding, TOKENS, t), t, t)

    check(c, t=t, log_probs=jax.nn.log_softmax(jax.jit(logits)(teacher).logits()))
    check_loss(c, lambda m: cross_entropy(logits(m), TOKENS), teacher)


@pytest.mark.slow
def test_fmlm():
    c, student, teacher = case("fmlm"), model("fmlm", "fmlm"), model("teacher", "flm")
    on = np.asarray(c["tau"][0] == c["tau"][2])
    order, diagonal = np.argsort(~on, kind="stable"), int(on.sum())  # Ours takes those rows first.
    s, u, t = times = student.quantile(c["tau"])

    @jax.jit
    def outputs():
        x, own = (embed_state(c["eps"], m.embedding, TOKENS, s) for m in (student, teacher))
        jumps = one_hot.semigroup(student.as_network(), x, s, u, t)
        taught = probs(teacher.classify_jump(own, s, s))
        return {
            "log_probs": jax.nn.log_softmax(student.classify_jump(x, s, t).logits()),
            "target": jnp.where(on[:, None, None], taught, jumps.probs(*jumps.inputs)),
        }

    def terms(m):
        networks = m.as_network(), m.as_network(), teacher.as_network()
        draw = TOKENS[order], c["eps"][order], times[:, order], diagonal
        return one_hot.fmlm_terms(*networks, *draw)[np.argsort(order)]

    check(c, t=times, **outputs())
    check_loss(c, terms, student)


@pytest.mark.parametrize(
    "group, file, kind", [("flm_sample", "teacher", "flm"), ("fmlm_sample", "fmlm", "fmlm")]
)
def test_a_one_hot_sampler(group, file, kind):
    c, flow = case(group), model(file, kind)
    fresh = c["fresh"] if "fresh" in c else jnp.zeros((int(c["steps"]) - 1, *c["start"].shape))
    noise, grid = (
        jnp.concatenate([c["start"][None], fresh]),
        fpf.time_grid(len(fresh) + 1, flow.quantile),
    )
    sample = functools.partial(sample_one_hot, renoise=float(c.get("renoise", 0)))
    last = jax.jit(lambda: sample(*flow.as_network(), noise, grid))()
    check(c, probs=probs(last), tokens=last.logits().argmax(-1))


def test_the_forward_derivative():
    c, student = case("jvp"), model("fmlm", "fmlm").resized(plain_time=True)

    def log_probs(x, s):
        return jax.nn.log_softmax(student.classify_jump(x @ student.embedding, s, c["c2"]).logits())

    along = c["v"], jnp.ones_like(c["c"])
    check(c, derivative=jax.jit(lambda: jax.jvp(log_probs, (c["x"], c["c"]), along)[1])())
