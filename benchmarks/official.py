"""The cases, through a checkout of the official PyTorch code that the user supplies.

It draws a whole batch as decoder rows or not, and a random count of diagonal rows. Here an update
is two accumulated batches with the counts fixed, so that both sides work through the same rows.
"""

import contextlib
import functools
import importlib.util
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cases
import torch
from cases import Call, Prepared, Shape

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_STAGES = {
    "teacher": ("ELFLitModule", "train_owt_ELF-B_gpt2.yml", []),
    "elf_star": ("FPFlow", "train_owt_ELF_star.yml", []),
    "offline": ("FPFlowMap", "train_owt_FMLM_star.yml", []),
    "online": (
        "FPFlowMap",
        "train_owt_FMLM_star.yml",
        ["elfmap_teacher_is_cdeq=false", "elfmap_sc_refine_steps=8"],
    ),
}


class _Setting(NamedTuple):
    compiled: bool
    bfloat16: bool

    def autocast(self) -> Any:
        return torch.autocast(_DEVICE, torch.bfloat16, enabled=self.bfloat16)


def _settings(root: Path, kind: str, shape: Shape, setting: _Setting) -> Any:
    """The stage's shipped settings, with the benchmark's network and encoder registered."""
    import encoders
    from configs import config
    from modules import layers, model

    sizes = dict(zip(("depth", "hidden_size", "num_heads"), shape.network, strict=True))
    model.ELF_models["benchmark"] = functools.partial(model.ELF, **sizes)
    encoders._REGISTRY[shape.encoder_folder] = encoders.GPT2Encoder
    if importlib.util.find_spec("flash_attn") is None:
        layers._flash4_bf16 = layers._flash_sdpa_bf16
    _, file, overrides = _STAGES[kind]
    settings = config.load_config_from_yaml(str(root / "configs" / "training_configs" / file))
    vars(settings).update(
        model="benchmark",
        encoder_model_name=shape.encoder_folder,
        max_length=shape.length,
        bottleneck_dim=shape.bottleneck,
        use_flash=setting.bfloat16,  # Its fused attention is bfloat16 only.
        grad_accum_steps=2,
        warmup_epochs=None,
        log_freq=2**30,
    )
    return config.apply_config_overrides(settings, overrides)


def _network(shape: Shape, setting: _Setting, **options: Any) -> Any:
    from modules import model

    return model.ELF_models["benchmark"](
        text_encoder_dim=shape.latent_dim,
        max_length=shape.length,
        bottleneck_dim=shape.bottleneck,
        num_model_mode_tokens=4,
        vocab_size=shape.vocab_size,
        use_flash=setting.bfloat16,
        **options,
    ).to(_DEVICE)


@contextlib.contextmanager
def _first_blocks_only(networks: list[Any]) -> Iterator[None]:
    stacks = [
        (n, name, getattr(n, name))
        for n in networks
        for name in ("blocks", "h")
        if hasattr(n, name)
    ]
    for network, name, blocks in stacks:
        setattr(network, name, blocks[:1])
    yield
    for network, name, blocks in stacks:
        setattr(network, name, blocks)


def _rehearse(networks: list[Any], work: Callable[[], Any], setting: _Setting) -> None:
    """Blocks are compiled one by one and share their code, so the first warms up all."""
    torch._dynamo.config.recompile_limit = 64
    for network in networks if setting.compiled else ():
        for part in getattr(network, "blocks", None) or [block.mlp for block in network.h]:
            part.compile(dynamic=False)
    with _first_blocks_only(networks):
        work()


def _sample(root: Path, case: str, shape: Shape, setting: _Setting) -> Call:
    from configs.config import SamplingConfig
    from utils import generation_utils, sampling_utils

    jumps, steps = case.startswith("generate"), cases.GENERATION.get(case)
    settings = _settings(root, "online" if jumps else "teacher", shape, setting)
    network = _network(shape, setting, double_time_emb=jumps).eval()
    sampler = SamplingConfig(sampling_method="sde", sde_gamma=1.5)
    if jumps:
        sampler = SamplingConfig(sampling_method="ctm", sde_gamma=0.75 if steps == 2 else 1.0)
    both = torch.randn(shape.samples, shape.length, 2 * shape.latent_dim, device=_DEVICE)
    half = torch.full((shape.samples,), 0.5, device=_DEVICE)

    @torch.no_grad()
    def call() -> None:
        with setting.autocast():
            if steps is None:
                network(both, half, self_cond_cfg_scale=half)[0][0, 0, 0].item()
                return
            x = 2 * torch.randn_like(both[..., : shape.latent_dim])
            grid = sampling_utils.get_sampling_steps(None, steps, _DEVICE)
            common = {"config": settings, "self_cond_cfg_scale": 3.0}
            x = generation_utils.generate_samples(
                network, x, grid, None, None, sampling_config=sampler, cfg_scale=1.0, **common
            )
            generation_utils.dlm_decode_batch(network, x, **common).cpu()

    _rehearse([network], call, setting)
    return call


def _fix_diagonal_rows(module: Any, count: int) -> None:
    draw = module._sample_two_time

    def redraw(*arguments: Any) -> Any:
        while ((times := draw(*arguments))[-1] == 0).sum() != count:
            pass
        return times

    module._sample_two_time = redraw


def _update(root: Path, kind: str, shape: Shape, setting: _Setting) -> Call:
    import lightning_module
    from utils import muon

    if not setting.bfloat16:
        # Its Muon casts to bfloat16, which many CPUs emulate at a crawl.
        vars(muon)["torch"] = types.SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})
    settings = _settings(root, kind, shape, setting)
    module = getattr(lightning_module, _STAGES[kind][0])(settings, shape.vocab_size).to(_DEVICE)
    module.setup()
    networks = [module.model, module.encoder.model]
    if kind != "teacher":
        phased = kind == "offline"
        teacher = _network(shape, setting, double_time_emb=phased, num_phase_tokens=4 * phased)
        module.teacher_model = teacher.requires_grad_(False).eval()
        networks.append(teacher)
        _fix_diagonal_rows(module, shape.diagonal_rows)
    optimizers = module.configure_optimizers()
    module.optimizers, module.manual_backward = lambda: optimizers, torch.Tensor.backward

    def batch(rows: int, decoding: bool, number: int) -> None:
        ones = torch.ones(rows, shape.length, device=_DEVICE)
        masks = {"attention_mask": ones, "encoder_attention_mask": ones, "cond_seq_mask": 0 * ones}
        ids = torch.randint(shape.vocab_size, ones.shape, device=_DEVICE)
        settings.decoder_prob = float(decoding)
        with setting.autocast():
            module.training_step({"input_ids": ids, **masks}, number).item()

    def call(last: int = 1) -> None:
        """The optimisers step after an odd-numbered batch."""
        batch(shape.decoder_rows, True, 0)
        batch(shape.rows - shape.decoder_rows, False, last)

    _rehearse(networks, lambda: call(last=0), setting)
    module.zero_grad()
    return call


def _score(shape: Shape, setting: _Setting) -> Call:
    from utils.metrics_utils import Metrics

    metrics = Metrics(shape.judge_folder, device=_DEVICE)

    def call() -> None:
        metrics.record_generative_perplexity(shape.texts(), shape.length)

    _rehearse([metrics._load_model().transformer], call, setting)
    return call


def prepare(case: str, shape: Shape, peer: Path, compiled: bool, bfloat16: bool) -> Prepared:
    """Prepares one case. Call it in a fresh process.

    Args:
      case: the name of the case.
      shape: its sizes.
      peer: the checkout of the official code.
      compiled: whether the blocks go through `torch.compile`.
      bfloat16: whether the code runs under autocast, with its fused attention and its own Muon.

    Returns:
      The case.
    """
    sys.path.insert(0, str(root := peer / "pytorch_lightning"))
    sys.stdout, setting = sys.stderr, _Setting(compiled, bfloat16)
    torch.manual_seed(0)
    if case in cases.UPDATES:
        call = _update(root, cases.UPDATES[case], shape, setting)
    elif case == "score":
        call = _score(shape, setting)
    else:
        call = _sample(root, case, shape, setting)
    peak_bytes = torch.cuda.max_memory_allocated if _DEVICE == "cuda" else int
    return Prepared(call, setting._asdict(), peak_bytes=peak_bytes)
