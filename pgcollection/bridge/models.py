"""Watch Megatron's models: correct or refuse their configs, and run each on its own grid.

The hooks are set once, and stay. They do nothing unless a patch or a block is open, or the global
grid is one that we built.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from pgcollection.accessors import AXES
from pgcollection.bridge import blocks, own_grid, variables
from pgcollection.bridge.own_grid import Model
from pgcollection.compat.imports import when_imported
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.megatron import known_faults, release
from pgcollection.compat.megatron.parameters import wrappers
from pgcollection.compat.patches import Feature, Handler, MissingName, Target, replace_attribute
from pgcollection.grid.errors import GridError
from pgcollection.grid.ranges import name_ranks
from pgcollection.groups.model_faults import check_model
from pgcollection.groups.state import differing_axes, is_on, models_are_watched, ranks_in

_CORE = "megatron.core"
_SCHEDULES = f"{_CORE}.pipeline_parallel.schedules"
_LANGUAGE_MODULE = f"{_CORE}.models.common.language_module.language_module:LanguageModule"
_BLOCK = f"{_CORE}.transformer.transformer_block:TransformerBlock"

_CORRECTING = Feature("Correcting a model's config")
_BUILD_ANY_MODULE = _CORRECTING.needs(f"{_CORE}.transformer.module:MegatronModule.__init__")
_BUILD_EXPERTS = _CORRECTING.needs(f"{_CORE}.transformer.moe.moe_layer:MoELayer.__init__")

_FEATURE = Feature("Checking a model, and running it on its own collection")
_LANGUAGE_MODEL_CLASS, _BLOCK_CLASS = _FEATURE.needs(_LANGUAGE_MODULE), _FEATURE.needs(_BLOCK)
_COMPILED_CLASS = _FEATURE.needs("torch._dynamo.eval_frame:OptimizedModule")
_MODEL_CLASSES = {
    _BLOCK: "",
    f"{_CORE}.models.gpt.gpt_model:GPTModel": "",
    f"{_CORE}.models.bert.bert_model:BertModel": "",
    f"{_CORE}.models.T5.t5_model:T5Model": "",
    f"{_CORE}.models.mamba.mamba_model:MambaModel": "<0.18",
    f"{_CORE}.models.hybrid.hybrid_model:HybridModel": ">=0.18",
}
_BUILDS = [_FEATURE.needs(f"{cls}.__init__", releases=when) for cls, when in _MODEL_CLASSES.items()]
_STEPS = [
    _FEATURE.needs(f"{_SCHEDULES}:forward_backward_no_pipelining"),
    _FEATURE.needs(f"{_SCHEDULES}:forward_backward_pipelining_with_interleaving"),
    _FEATURE.needs(f"{_SCHEDULES}:forward_backward_pipelining_without_interleaving"),
]
#: What captures CUDA graphs around a model, each with how to find that model from its ``self``.
_CAPTURES: dict[Target, Callable[[Any], object]] = {
    _FEATURE.needs(f"{_CORE}.full_cuda_graph:FullCudaGraphWrapper.__call__"): lambda self: None,
    _FEATURE.needs(
        f"{_CORE}.transformer.cuda_graphs:TECudaGraphHelper.create_cudagraphs"
    ): lambda self: self.model,
    _FEATURE.needs(
        f"{_CORE}.optimizer.optimizer_cuda_graph:OptimizerCudaGraphWrapper.__call__",
        releases=">=0.17",
    ): lambda self: getattr(self.optimizer_step_func, "__self__", None),
}
_MAKE_OPTIMIZER = _FEATURE.needs(f"{_CORE}.optimizer:get_megatron_optimizer")
_OTHER_USES = [
    *(
        _FEATURE.needs(f"{cls}.sharded_state_dict", releases=when)
        for cls, when in _MODEL_CLASSES.items()
    ),
    _FEATURE.needs(f"{_CORE}.distributed.finalize_model_grads:finalize_model_grads"),
    _FEATURE.needs(f"{_CORE}.distributed:DistributedDataParallel.__init__"),
    _FEATURE.needs(f"{_CORE}.optimizer.optimizer:ChainedOptimizer.step"),
    _FEATURE.needs(f"{_CORE}.optimizer.optimizer:ChainedOptimizer.sharded_state_dict"),
]


_hooks = contextlib.ExitStack()
_optimized: weakref.WeakKeyDictionary[object, Model] = weakref.WeakKeyDictionary()


@functools.cache
def watch_models() -> None:
    atexit.register(_hooks.close)  # Python's own clean-up would find its modules gone.
    _hooks.callback(own_grid.stop_redirecting)
    handlers: dict[Target, Handler] = {
        _BUILD_ANY_MODULE: _correct_config,
        _BUILD_EXPERTS: _correct_experts,
        _MAKE_OPTIMIZER: _make_optimizer,
        **dict.fromkeys(_BUILDS, _build),
        **dict.fromkeys(_STEPS, _step),
        **dict.fromkeys(_OTHER_USES, _use),
        **{target: functools.partial(_capture, find) for target, find in _CAPTURES.items()},
    }
    for target, handler in handlers.items():
        start = functools.partial(target.intercept, functools.partial(_if_watched, handler))
        _when_imported(target, start)
    for target in (_LANGUAGE_MODEL_CLASS, _BLOCK_CLASS, _COMPILED_CLASS):
        _when_imported(target, functools.partial(_watch_calls, target))


def _when_imported(target: Target, start: Callable[[], Any]) -> None:
    """We import no module of Megatron's for this, since frameworks patch some before that."""

    def hook() -> None:
        try:
            _hooks.enter_context(start())
        except MissingName as error:
            if not target.releases:
                warnings.warn(f"{error} Going on without it.", stacklevel=1)

    _hooks.enter_context(when_imported(target.module, hook))


def _if_watched(handler: Handler, proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    if models_are_watched():
        return handler(proceed, *args, **kwargs)
    return proceed(*args, **kwargs)


def _correct_config(proceed: Handler, module: nn.Module, config: object) -> None:
    known_faults.correct_config(config)
    proceed(module, config)


def _correct_experts(proceed: Handler, layer: Any, /, *args: Any, **kwargs: Any) -> None:
    proceed(layer, *args, **kwargs)
    known_faults.correct_experts(layer)


def _build(proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    fields, config = _collection_and_config_in([*args, *kwargs.values()])
    if torch.distributed.is_initialized():
        check_model(fields or megatron_globals.known_fields(), config)
    if not is_on(fields, blocks.global_fields()) or blocks.newest():
        variables.check_can_separate(config)
    return _on_grid_of(_described_model("model", fields, config), proceed, args, kwargs)


def _capture(find: Callable[[Any], object], proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
    model = _model_in([find(args[0]), *args], kwargs)
    return _on_grid_of(model._replace(is_stateful=True), proceed, args, kwargs)


def _step(proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    model = _model_in(args, kwargs)
    _check_block(model)
    return _on_grid_of(model, proceed, args, kwargs)


def _use(proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    return _on_grid_of(_model_in(args, kwargs), proceed, args, kwargs)


def _make_optimizer(proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    model = _model_in(args, kwargs)
    optimizer = _on_grid_of(model, proceed, args, kwargs)
    _optimized[optimizer] = model
    return optimizer


def _on_grid_of(model: Model, proceed: Handler, args: Any, kwargs: Any) -> object:
    scope = own_grid.scope_for(model)
    if scope is None:
        return proceed(*args, **kwargs)
    with own_grid.entered(scope):
        return proceed(*args, **kwargs)


def _watch_calls(target: Target) -> contextlib.AbstractContextManager[object]:
    """Not an interception, which would keep torch.compile out of the model."""
    cls: Any = target.get()
    own = vars(cls).get("__call__")

    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> object:
        proceed = functools.partial(own, module) if own else super(cls, module).__call__
        if torch.compiler.is_compiling() and not own_grid.is_redirecting:
            return proceed(*args, **kwargs)
        scope = _scope_of_call(module)
        if scope is None:
            return proceed(*args, **kwargs)
        with own_grid.entered(scope):
            output = proceed(*args, **kwargs)
        own_grid.follow_into_backward(scope, output)
        return output

    return replace_attribute(cls, "__call__", __call__)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _scope_of_call(module: nn.Module) -> own_grid.Scope | None:
    if not models_are_watched():
        return None
    model = _model_in([module], {})
    # A tower of another model may have groups of its own on purpose.
    if not isinstance(list(wrappers(module))[-1], _BLOCK_CLASS.get()):
        _check_block(model)
    if not own_grid.is_redirecting and is_on(model.fields, megatron_globals.axes()):
        return None
    return own_grid.scope_for(model)


def _check_block(model: Model) -> None:
    block = blocks.newest()
    if block is None or is_on(model.fields, block.fields):
        return
    if axes := differing_axes(model.fields, block.fields):
        raise GridError(
            f"This {model.name} is on the grid with {_described(model.fields, axes)}, but runs in "
            f"the use_process_groups block at {block.site.place}, whose grid has "
            f"{_described(block.fields, axes)}. Run it in a block of its own grid."
        )


def _described(fields: Mapping[str, Any], axes: Iterable[str]) -> str:
    if not any(fields.get(axis) for axis in AXES):
        return "no place for this rank"
    ranks = {axis: ranks_in(fields, axis) for axis in axes}
    return " and ".join(f"{axis} {len(its)} ({name_ranks(its)})" for axis, its in ranks.items())


def _model_in(args: Iterable[Any], kwargs: Mapping[str, Any]) -> Model:
    """The model among the arguments, or else what their collection and config tell."""
    values = [*args, *kwargs.values()]
    for value in values:
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, nn.Module) and "_modules" in vars(value):  # Or it is being built.
            *_, core = wrappers(value)
            own = [vars(core).get("pg_collection"), vars(core).get("config")]
            fields, config = _collection_and_config_in(own)
            if fields:
                return _described_model(type(core).__name__, fields, config)
        elif isinstance(value, release.module("optimizer").MegatronOptimizer):
            return _optimized.get(value) or Model("optimizer", {})
    return _described_model("model", *_collection_and_config_in(values))


def _collection_and_config_in(values: list[object]) -> tuple[Mapping[str, Any], object]:
    fields: Mapping[str, Any] = {}
    config = None
    for value in values:
        if isinstance(value, release.collection_class()):
            fields = vars(value)
        elif isinstance(value, release.module("model_parallel_config").ModelParallelConfig):
            config = value
    return fields, config


def _described_model(name: str, fields: Mapping[str, Any], config: object) -> Model:
    virtual_size = getattr(config, "virtual_pipeline_model_parallel_size", None)
    return Model(name, fields, virtual_size, variables.is_stateful(config))
