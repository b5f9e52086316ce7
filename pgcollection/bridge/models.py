"""Watch Megatron's models: correct or refuse their configs, and run each on its own grid.

The hooks are set once, and stay. They do nothing unless a patch or a block is open, or the global
grid is one that we built.
"""

import atexit
import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from pgcollection.accessors import AXES
from pgcollection.bridge import blocks, own_grid, seeds, variables
from pgcollection.bridge.own_grid import Model
from pgcollection.bridge.refusal import tell_the_other_ranks
from pgcollection.compat.megatron import globals as megatron_globals
from pgcollection.compat.megatron import known_faults, release
from pgcollection.compat.megatron.parameters import wrappers
from pgcollection.compat.patches import Feature, Handler, Target, replace_attribute
from pgcollection.grid.errors import GridError
from pgcollection.grid.ranges import name_ranks
from pgcollection.groups.model_faults import check_model
from pgcollection.groups.state import differing_axes, is_on, models_are_watched, ranks_in
from pgcollection.groups.validate import validate_for_training

_FEATURE = Feature("Checking a model, and running it on its own collection")
_CORE = "megatron.core"
_BLOCK = "transformer.transformer_block:TransformerBlock"
_BLOCK_CLASS = _FEATURE.needs(f"{_CORE}.{_BLOCK}")
#: With the releases that have each, if not all do.
_MODEL_CLASSES = {
    _BLOCK: "",
    "models.gpt.gpt_model:GPTModel": "",
    "models.bert.bert_model:BertModel": "",
    "models.T5.t5_model:T5Model": "",
    "models.mamba.mamba_model:MambaModel": "<0.18",
    "models.hybrid.hybrid_model:HybridModel": ">=0.18",
}

_optimized: weakref.WeakKeyDictionary[object, Model] = weakref.WeakKeyDictionary()


@functools.cache
def watch_models() -> None:
    hooks = contextlib.ExitStack()
    atexit.register(hooks.close)  # Python's own clean-up would find its modules gone.
    hooks.callback(own_grid.stop_redirecting)
    hooks.enter_context(_FEATURE.applied())


def _watches(path: str, releases: str = "") -> Callable[[Handler], Handler]:
    """Declare a handler of that function of megatron.core, for while models are watched."""

    def declare(handler: Handler) -> Handler:
        @_FEATURE.intercepts(f"{_CORE}.{path}", releases=releases)
        def if_watched(proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
            if models_are_watched():
                return handler(proceed, *args, **kwargs)
            return proceed(*args, **kwargs)

        return handler

    return declare


@_watches("transformer.module:MegatronModule.__init__")
def _correct_config(proceed: Handler, module: nn.Module, config: object) -> None:
    known_faults.correct_config(config)
    proceed(module, config)


@_watches("transformer.moe.moe_layer:MoELayer.__init__")
def _correct_experts(proceed: Handler, layer: Any, /, *args: Any, **kwargs: Any) -> None:
    proceed(layer, *args, **kwargs)
    known_faults.correct_experts(layer)


@_watches("tensor_parallel.random:model_parallel_cuda_manual_seed")
def _seed(proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    result = proceed(*args, **kwargs)
    if torch.distributed.is_initialized():
        call = inspect.signature(proceed).bind(*args, **kwargs)
        call.apply_defaults()
        seeds.note_seeding(proceed, call.arguments)
    return result


@_watches("models.gpt.gpt_layer_specs:get_gpt_decoder_block_spec")
@_watches("models.gpt.gpt_layer_specs:get_gpt_mtp_block_spec_for_backend")
def _make_spec(proceed: Handler, /, config: object, *args: Any, **kwargs: Any) -> object:
    """These take no collection. Before 0.20 they ask the globals although they are told a stage."""
    if kwargs.get("pp_rank") is None:
        return proceed(config, *args, **kwargs)
    with own_grid.on_stage(kwargs["pp_rank"], config):
        return proceed(config, *args, **kwargs)


def _build(proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    fields, config = _collection_and_config_in([*args, *kwargs.values()])
    groups: Mapping[str, Any] = {}
    if torch.distributed.is_initialized():
        groups = fields or megatron_globals.known_fields()
        check_model(groups, config)
    if not is_on(fields, blocks.global_fields()) or blocks.newest():
        for used in variables.used_by(config):
            used.feature.check()  # Or we could not keep its state apart from that of other grids.
    with seeds.drawing_weights(groups, config):
        return own_grid.run(_model("model", fields, config), proceed, *args, **kwargs)


@_watches("optimizer:get_megatron_optimizer")
def _make_optimizer(
    proceed: Handler, /, config: Any, model_chunks: Any, *args: Any, **kwargs: Any
) -> object:
    model = _model_in(model_chunks, *args, *kwargs.values())
    fields, _ = _collection_and_config_in([*args, *kwargs.values()])
    if not fields and not is_on(model.fields, megatron_globals.axes()):
        fields = model.fields
    elif not fields and (block := blocks.newest()):
        fields = block.fields
    make = functools.partial(own_grid.run, model, proceed, config, model_chunks, *args, **kwargs)
    try:
        validate_for_training(fields, model_chunks, config)
    except GridError as fault:
        tell_the_other_ranks(fault, make)
        raise
    optimizer = make()
    _optimized[optimizer] = model
    return optimizer


@_watches("pipeline_parallel.schedules:forward_backward_no_pipelining")
@_watches("pipeline_parallel.schedules:forward_backward_pipelining_with_interleaving")
@_watches("pipeline_parallel.schedules:forward_backward_pipelining_without_interleaving")
def _step(proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    model = _model_in(*args, *kwargs.values())
    _check_may_run(model)
    return own_grid.run(model, proceed, *args, **kwargs)


@_watches("full_cuda_graph:FullCudaGraphWrapper.__call__")
@_watches("transformer.cuda_graphs:TECudaGraphHelper.create_cudagraphs")
@_watches("optimizer.optimizer_cuda_graph:OptimizerCudaGraphWrapper.__call__", ">=0.17")
def _capture(proceed: Handler, capturer: Any, /, *args: Any, **kwargs: Any) -> object:
    """The first is given the model, the second holds it, and the third its optimizer's method."""
    optimizer = getattr(getattr(capturer, "optimizer_step_func", None), "__self__", None)
    model = _model_in(getattr(capturer, "model", optimizer), *args, *kwargs.values())
    return own_grid.run(model._replace(is_stateful=True), proceed, capturer, *args, **kwargs)


@_watches("distributed.finalize_model_grads:finalize_model_grads")
@_watches("distributed:DistributedDataParallel.__init__")
@_watches("optimizer.optimizer:ChainedOptimizer.step")
@_watches("optimizer.optimizer:ChainedOptimizer.sharded_state_dict")
def _use(proceed: Handler, /, *args: Any, **kwargs: Any) -> object:
    return own_grid.run(_model_in(*args, *kwargs.values()), proceed, *args, **kwargs)


for _class, _releases in _MODEL_CLASSES.items():
    _watches(f"{_class}.__init__", _releases)(_build)
    _watches(f"{_class}.sharded_state_dict", _releases)(_use)


@_FEATURE.patches(f"{_CORE}.models.common.language_module.language_module:LanguageModule")
@_FEATURE.patches(f"{_CORE}.{_BLOCK}")
@_FEATURE.patches("torch._dynamo.eval_frame:OptimizedModule")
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

    if cls.__name__ == "OptimizedModule":
        # Older torch wraps its own graphs in such a module, and fails if it traces their calls.
        return replace_attribute(cls, "__call__", torch.compiler.disable(__call__))
    return replace_attribute(cls, "__call__", __call__)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _scope_of_call(module: nn.Module) -> own_grid.Scope | None:
    if not models_are_watched():
        return None
    model = _model_in(module)
    # A tower of another model may have groups of its own on purpose.
    if not isinstance(list(wrappers(module))[-1], _BLOCK_CLASS.get()):
        _check_may_run(model)
    if not own_grid.is_redirecting and is_on(model.fields, megatron_globals.axes()):
        return None
    return own_grid.scope_for(model)


def _check_may_run(model: Model) -> None:
    block = blocks.newest()
    is_elsewhere = block and not is_on(model.fields, block.fields)
    if block and is_elsewhere and (axes := differing_axes(model.fields, block.fields)):
        raise GridError(
            f"This {model.name} is on the grid with {_described(model.fields, axes)}, but runs in "
            f"the use_process_groups block at {block.place}, whose grid has "
            f"{_described(block.fields, axes)}. Run it in a block of its own grid."
        )
    if model.drops_out:
        seeds.claim_for_dropout(model.name, model.fields)


def _described(fields: Mapping[str, Any], axes: Iterable[str]) -> str:
    if not any(fields.get(axis) for axis in AXES):
        return "no place for this rank"
    ranks = {axis: ranks_in(fields, axis) for axis in axes}
    return " and ".join(f"{axis} {len(its)} ({name_ranks(its)})" for axis, its in ranks.items())


def _model_in(*arguments: object) -> Model:
    """The model among a call's arguments, or else what their collection and config tell."""
    for value in arguments:
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, nn.Module) and "_modules" in vars(value):  # Or it is being built.
            *_, core = wrappers(value)
            own = [vars(core).get("pg_collection"), vars(core).get("config")]
            fields, config = _collection_and_config_in(own)
            if fields:
                return _model(type(core).__name__, fields, config, core.training)
        elif isinstance(value, release.module("optimizer").MegatronOptimizer):
            return _optimized.get(value) or Model("optimizer", {})
    return _model("model", *_collection_and_config_in(arguments))


def _collection_and_config_in(values: Iterable[object]) -> tuple[Mapping[str, Any], object]:
    fields: Mapping[str, Any] = {}
    config = None
    for value in values:
        if isinstance(value, release.collection_class()):
            fields = vars(value)
        elif isinstance(value, release.module("model_parallel_config").ModelParallelConfig):
            config = value
    return fields, config


def _model(name: str, fields: Mapping[str, Any], config: object, trains: bool = False) -> Model:
    virtual_size = getattr(config, "virtual_pipeline_model_parallel_size", None)
    dropout = getattr(config, "hidden_dropout", 0) or getattr(config, "attention_dropout", 0)
    is_stateful = bool(variables.used_by(config))
    return Model(name, fields, virtual_size, is_stateful, drops_out=trains and dropout > 0)
