"""The one table of rules, by canonical op name."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from autotest._oracle.rules import draws, duplicates, factors, pooling, spectra, ties, undefined
from autotest._oracle.rules.residuals import check_factors
from autotest._oracle.rules.rule import Rule, Support

_FUNCTIONAL, _ATEN = "torch.nn.functional", "torch.ops.aten."


def _all(names: str, rule: Rule, home: str = "torch") -> dict[str, Rule]:
    return {f"{home}.{name}": rule for name in names.split()}


def _always(*_: Any, **__: Any) -> bool:
    return True


def _within(*bounds: Any, **named: Any) -> Callable[..., Support]:
    return lambda *_, **__: Support(*bounds, **named)


def _draws(support: Callable[..., Support], **more: Any) -> Rule:
    return Rule(support=support, plain_gradient=_always, **more)


def _factors(defects: Callable[..., Any], gradient: Any = None, **more: Any) -> Rule:
    return Rule(partial(check_factors, defects), gradient=gradient, **more)


def _lowrank(check: Callable[..., None]) -> Rule:
    return Rule(joint=check, statistics=False, gradient=spectra.lowrank_gradient, phased=(0, 2))


def _writes(writes: Callable[..., Any]) -> Rule:
    return Rule(
        nearest=partial(duplicates.nearest_write, writes), gradient=partial(duplicates.write_gradient, writes)
    )


def _pools() -> dict[str, Rule]:
    rules = {}
    for ndim in (1, 2, 3):
        for kind in ("max", "adaptive_max", "fractional_max"):
            for name in (f"{kind}_pool{ndim}d", f"{kind}_pool{ndim}d_with_indices"):
                for home in (torch, torch.nn.functional):
                    if pool := getattr(home, name, None):
                        rule = Rule(
                            partial(pooling.check_pool, pool, ndim),
                            gradient=partial(pooling.pool_gradient, pool, ndim),
                        )
                        if kind == "fractional_max":
                            named = _always if name.endswith("indices") else None
                            joint = partial(pooling.check_drawn_pool, ndim)
                            rule = replace(rule, joint=joint, plain_gradient=named)
                        rules[f"{home.__name__}.{name}"] = rule
        rules[f"{_FUNCTIONAL}.max_unpool{ndim}d"] = _writes(partial(duplicates.unpool_writes, ndim))
    return rules


_BATCH_NORM = Rule(undefined=undefined.saved_statistics)
_MAY_FAIL = Rule(undefined=undefined.failed_matrices, gradient=undefined.failed_gradient)
_RRELU = Rule(support=draws.rrelu, slope=draws.rrelu_slope, gradient=draws.rrelu_gradient)

RULES: dict[str, Rule] = {
    # Ties, whose order torch leaves open. It documents the first for `max`, `min` and `argmax`.
    **_all("median nanmedian", Rule(ties.check_median, gradient=ties.median_gradient)),
    **_all("cummax cummin", Rule(ties.check_running)),
    **_all("quantile nanquantile", Rule(gradient=ties.quantile_gradient)),
    "torch.mode": Rule(ties.check_mode),
    "torch.kthvalue": Rule(ties.check_kthvalue),
    "torch.topk": Rule(ties.check_topk),
    "torch.sort": Rule(ties.check_sort),
    "torch.argsort": Rule(ties.check_argsort),
    "torch.msort": Rule(gradient=ties.msort_gradient),
    "torch.unique": Rule(ties.check_unique),
    **_pools(),
    # Duplicate indices.
    **_all("scatter scatter_", _writes(duplicates.scatter_writes)),
    **_all("index_copy index_copy_", _writes(duplicates.index_copy_writes)),
    **_all("index_put index_put_", _writes(duplicates.index_put_writes)),
    **_all("put put_", _writes(duplicates.put_writes)),
    "torch.Tensor.__setitem__": _writes(duplicates.setitem_writes),
    # Decompositions.
    "torch.linalg.eigh": _factors(spectra.eigh_defects, spectra.eigh_gradient, phased=(1,)),
    "torch.linalg.eigvalsh": Rule(gradient=spectra.eigh_gradient),
    "torch.linalg.eig": _factors(spectra.eig_defects, spectra.eig_gradient, phased=(1,)),
    "torch.linalg.eigvals": _factors(
        spectra.eigvals_defects, spectra.eig_gradient, reorder=spectra.in_order_of
    ),
    "torch.linalg.svd": _factors(spectra.svd_defects, spectra.svd_gradient, phased=(0, 2)),
    "torch.svd": _factors(spectra.old_svd_defects, spectra.svd_gradient, phased=(0, 2)),
    "torch.linalg.svdvals": Rule(gradient=spectra.svd_gradient),
    "torch.svd_lowrank": _lowrank(spectra.check_svd_lowrank),
    "torch.pca_lowrank": _lowrank(spectra.check_pca_lowrank),
    **_all(
        "qr linalg.qr", _factors(factors.qr_defects, partial(factors.triangular_gradient, 1), phased=(0, 1))
    ),
    "torch.geqrf": _factors(factors.geqrf_defects),
    "torch.linalg.lu": _factors(factors.lu_defects, partial(factors.triangular_gradient, 2)),
    **_all(
        "lu linalg.lu_factor linalg.lu_factor_ex",
        _factors(factors.lu_factor_defects, partial(factors.triangular_gradient, 0)),
    ),
    **_all("linalg.ldl_factor linalg.ldl_factor_ex", _factors(factors.ldl_defects)),
    "torch.linalg.lstsq": _factors(factors.lstsq_defects, factors.lstsq_gradient),
    # Random ops. Those not listed still get every check but the support.
    "torch.bernoulli": _draws(draws.bernoulli),
    "torch.bernoulli_": _draws(draws.bernoulli_in_place),
    **_all("dropout dropout_ feature_dropout feature_dropout_", Rule(support=draws.dropout, masks=True)),
    **_all("dropout dropout1d dropout2d dropout3d", Rule(support=draws.dropout, masks=True), _FUNCTIONAL),
    **_all("alpha_dropout alpha_dropout_ feature_alpha_dropout feature_alpha_dropout_", Rule(masks=True)),
    **_all("alpha_dropout feature_alpha_dropout", Rule(masks=True), _FUNCTIONAL),
    "torch.native_dropout": _draws(draws.dropout),
    **_all("scaled_dot_product_attention multi_head_attention_forward", Rule(support=_within()), _FUNCTIONAL),
    **_all("rrelu nn.functional.rrelu nn.functional.rrelu_", _RRELU),
    f"{_FUNCTIONAL}.gumbel_softmax": Rule(joint=draws.check_gumbel_softmax, plain_gradient=draws.is_soft),
    **_all("randn_like normal_ Tensor.cauchy_ nn.init.normal_", _draws(_within())),
    "torch.normal": _draws(draws.normal),
    "torch.nn.init.trunc_normal_": _draws(draws.truncated),
    **_all("Tensor.uniform_ nn.init.uniform_", _draws(draws.uniform)),
    **_all("Tensor.exponential_ Tensor.log_normal_", _draws(_within(low=0))),
    **_all("randint_like Tensor.random_", _draws(draws.randint)),
    "torch.rand_like": _draws(_within(0, 1)),
    "torch.poisson": _draws(draws.poisson),
    "torch.binomial": _draws(draws.binomial),
    "torch.Tensor.geometric_": _draws(_within(low=1, whole=True)),
    "torch.multinomial": _draws(draws.multinomial, joint=draws.check_multinomial),
    # Uninitialised memory.
    **_all(
        "empty empty_like empty_strided empty_permuted Tensor.new_empty Tensor.new_empty_strided",
        Rule(uninitialised=True),
    ),
    "torch.distributed.tensor.empty": Rule(uninitialised=True),
    **_all("Tensor.resize_ Tensor.resize_as_ resize_as_", Rule(undefined=undefined.beyond_input)),
    **_all("as_strided as_strided_", Rule(undefined=undefined.beyond_input, aliases=True)),
    "torch.as_strided_copy": Rule(undefined=undefined.copied_from_beyond),
    **_all("native_batch_norm _native_batch_norm_legit", _BATCH_NORM),
    **_all("native_batch_norm _native_batch_norm_legit", _BATCH_NORM, "torch.ops.aten"),
    "torch.ops.aten._batch_norm_with_update": Rule(undefined=partial(undefined.results_from, 3)),
    **_all(
        "_flash_attention_forward _efficient_attention_forward",
        Rule(undefined=partial(undefined.results_from, 2)),
        "torch.ops.aten",
    ),
    **_all("cholesky_ex inv_ex solve_ex", _MAY_FAIL, "torch.linalg"),
    **_all(
        " ".join(name for name in dir(torch.special) if "_polynomial_" in name),
        Rule(undefined=undefined.at_nonfinite),
        "torch.special",
    ),
}
_NO_RULE = Rule()


def rule_for(op: str) -> Rule:
    return RULES.get(op) or (_of_overload(op) if op.startswith(_ATEN) else _NO_RULE)


@cache
def _of_overload(op: str) -> Rule:
    """An aten op has the open results of torch's function of its name, whose parameters it shares."""
    name = op.removeprefix(_ATEN).partition(".")[0]
    dotted = re.sub("^_?(linalg|special)_", r"\1.", name)
    names = (_ATEN + name, f"torch.{dotted}", f"torch.Tensor.{name}", f"{_FUNCTIONAL}.{name}")
    rule = next((RULES[each] for each in names if each in RULES), _NO_RULE)
    if rule is _MAY_FAIL:
        return rule
    return Rule(
        rule.compare,
        rule.nearest,
        uninitialised=rule.uninitialised,
        undefined=rule.undefined,
        aliases=rule.aliases,
    )


def is_open_factor(tensor: torch.Tensor) -> bool:
    """Whether it comes straight from a decomposition, also from one inside the user's own function."""
    made = re.fullmatch(r"Linalg(\w+)Backward0", tensor.grad_fn.name()) if tensor.grad_fn else None
    return made is not None and tensor.output_nr in rule_for(f"torch.linalg.{made[1].lower()}").phased
