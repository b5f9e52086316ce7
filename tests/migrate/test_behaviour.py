"""Rewritten code does what it did when nothing is passed, and follows a collection that is."""

import textwrap
import traceback

import pytest

from pgcollection.accessors import ACCESSORS
from pgcollection.testing import run_on_ranks
from tests.migrate.oracle import Oracle

HEAD = """\
import contextlib, copy, dataclasses, functools, pickle
import torch
from megatron.core import mpu
from megatron.core.process_groups_config import ProcessGroupCollection
"""
TP = "mpu.get_tensor_model_parallel_world_size()"
PP = "mpu.get_pipeline_model_parallel_world_size()"
CP = "mpu.get_context_parallel_world_size()"
CASES = {}


def case(name, source, call="f(**given)", *, follows=True, **others):
    """``follows`` is "assumed" where only the assumptions let the code follow a collection, and
    False where it may be left."""
    files = {"m": source, **others}
    for key, text in files.items():
        text = textwrap.dedent(text).replace("TP()", TP).replace("PP()", PP).replace("CP()", CP)
        files[key] = HEAD + text
    CASES[name] = {f"{key}.py": text for key, text in files.items()}, call, follows


_NOT_ON_EVERY_RELEASE = ("gtp", "dynamic", "hybrid", "modulo", "all_gather", "virtual", "all_ranks")
_NOT_IN_THESE_GRIDS = ("gloo", "hierarchical", "get_inter_", "get_embedding", "get_position")
for _name in ACCESSORS:
    if not any(word in _name for word in _NOT_ON_EVERY_RELEASE + _NOT_IN_THESE_GRIDS):
        _flag = "with_context_parallel=True" * ("amax" in _name or "tensor_and_data" in _name)
        case(_name, f"def f():\n    return mpu.{_name}({_flag})")
for _call in (
    "get_data_parallel_group(True)",
    "get_data_parallel_rank(with_context_parallel=True)",
    "get_data_parallel_src_rank(with_context_parallel=True)",
    "get_embedding_group(check_initialized=False)",
    "get_tensor_model_parallel_group(check_initialized=False)",
    "is_pipeline_last_stage(ignore_virtual=True)",
):
    case(_call, f"def f():\n    return mpu.{_call}")

case("operator precedence", """
    def f():
        return (
            not mpu.is_pipeline_last_stage(), mpu.is_pipeline_first_stage() + 1, -CP() ** 2,
            mpu.is_pipeline_last_stage() is True, 1 if mpu.is_pipeline_first_stage() else 2,
            f"{TP():>3} {mpu.is_pipeline_last_stage()!r} {CP()}",
        )
""")  # fmt: skip
case("branches not taken", """
    def f(x):
        if x:
            return TP()
        elif x is None and PP():
            return 1
        while x:
            PP()
        for _ in range(x):
            PP()
        assert not x, TP()
        return (x and TP(), TP() if x else 0, [PP() for _ in range(x)], 1 < x < TP(),
                x and mpu.is_pipeline_last_stage(), f"{x and TP()}")
""", "f(0, **given)", follows="assumed")  # fmt: skip
case("one-line suites", """
    def g(): return TP()
    def f(x=1):
        if x: y = PP(); z = g()
        a = 1; b = TP()
        return y, z, a, b
""")  # fmt: skip
case("initialisation tests", """
    def g():
        if not mpu.model_parallel_is_initialized():
            return -1
        return PP()
    def f():
        size = TP() if mpu.is_initialized() else 1
        if mpu.is_initialized() and CP() > 2:
            size += 10
        if mpu.is_initialized():
            def closure(): return h()
            size += closure()
        return size, g(), mpu.is_initialized() and h()
    def h(): return TP()
""", follows=False)  # fmt: skip
case("errors as tests", """
    def f():
        try:
            a = TP()
        except AssertionError:
            a = -1
        try:
            b = PP()
        except Exception:
            b = -2
        with contextlib.suppress(AssertionError):
            b += TP()
        return a, b, CP() or 1
""", follows=False)  # fmt: skip
case("error caught by a caller", """
    def h(): return TP()
    def g(): return h()
    def f():
        try:
            return g()
        except AssertionError:
            return -1
""")  # fmt: skip
case("overrides", """
    def g(): return TP(), mpu.is_pipeline_last_stage()
    def f(overriding):
        if overriding:
            mpu.set_tensor_model_parallel_world_size(7)
            mpu.set_pipeline_model_parallel_rank(0)
        return g()
""", "f(True, **given)", follows=False)  # fmt: skip
case("late reads", """
    def generate():
        yield TP()
        yield TP()
    def make():
        def closure():
            return TP()
        return closure, lambda: PP(), (TP() for _ in range(1)), generate()
    def f(oracle, made):
        closure, function, lazy, generator = made
        first = next(generator)
        with oracle.state("other"):
            return first, closure(), function(), next(lazy), next(generator)
""", "f(oracle, make(**given))", follows=False)  # fmt: skip
case("nothing is read until called", """
    def make():
        return lambda: str(PP())
    class A:
        def __init__(self): pass
        def size(self): return TP()
""", "[callable(make(**given)), bool(A(**given))]")  # fmt: skip
case("grid replaced in between", """
    def swap():
        mpu._TENSOR_MODEL_PARALLEL_GROUP = mpu._CONTEXT_PARALLEL_GROUP
    def indirect():
        swap()
    def f():
        sizes = [TP()]
        for _ in range(2):
            sizes.append(mpu.get_tensor_model_parallel_group().size())
            indirect()
        return sizes, TP()
""", follows=False)  # fmt: skip
case("signatures", """
    def a(x, /): return TP() + x
    def b(*args): return PP() + sum(args)
    def c(x, *, y=(1)): return a(x) + y
    def d(x=2, **options): return b(x, *options.values()) + c(x, **{"y": 5})
    def e(items): return sum(items) + TP()
    async def unused(): return TP()
    def f(): return d(3, z=4), e(i for i in range(3)), functools.partial(a, 1)(), d()
""", follows="assumed")  # fmt: skip
case("across modules", """
    import helpers as h
    from helpers import inner as renamed
    def f(): return h.outer(1), renamed(), TP()
""", follows="assumed", helpers="""
    def inner(): return PP()
    def outer(x): return inner() + CP() + x
""")  # fmt: skip
case("a class that makes itself, and a base that calls back", """
    class Base:
        def __init__(self): self.early = self.size()
    class A(Base):
        def __init__(self): super().__init__()
        def size(self): return TP()
        @classmethod
        def _make(cls): return cls()
    def f(): return A().early, A._make().early
""", follows="assumed")  # fmt: skip
case("recursion", "def f(n=2): return TP() + (f(n - 1) if n else 0)")
case("names already taken", """
    groups = 5
    def g(): return PP()
    def f(pgs=3):
        dist = torch = 1
        return groups, pgs, g(), TP(), mpu.get_pipeline_model_parallel_first_rank(), dist, torch
""")  # fmt: skip
case("classes", """
    from base import Base
    class Middle(Base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
        def setup(self): return CP() + TP()
    class Bare(Middle):
        @property
        def depth(self): return PP()
    class Old(Base):
        def __init__(self):
            Base.__init__(self, 1)
    def f():
        bare = Bare(3)
        return bare.early, bare.depth, bare.size(), Old().size(), Base.static(), Bare.build()
""", base="""
    class Base(torch.nn.Module):
        def __init__(self, x):
            super().__init__()
            self.x, self.early = x, self.setup()
        def setup(self): return 0
        def size(self): return self.x * TP()
        @staticmethod
        def static(): return PP()
        @classmethod
        def build(cls): return TP()
""")  # fmt: skip
case("class without __init__", """
    class A:
        def a(self): return TP()
        def b(self): return self.a() + PP()
    class B(A):
        def __init__(self, x):
            super().__init__()
            self.x = x
    class C(A):
        def c(self): return PP()
    def f(): return A().b(), B(1).b(), C().c()
""", follows="assumed")  # fmt: skip
case("subclass that skips __init__", """
    class A:
        def __init__(self): self.x = 1
        def size(self): return TP()
    def f(): return type("B", (A,), {"__init__": lambda self: None})().size()
""", follows=False)  # fmt: skip
case("pickled and copied", """
    class A:
        def __init__(self): self.size = TP()
        def depth(self): return PP()
    def f():
        a = A()
        return TP(), pickle.loads(pickle.dumps(a)).depth(), copy.deepcopy(a).size
""", "f()", follows=False)  # fmt: skip
case("fallback is not stored in a copied object", """
    class A:
        def __init__(self): pass
        def depth(self): return PP()
    def f(pg_collection=None):
        if pg_collection is None:
            pg_collection = ProcessGroupCollection.use_mpu_process_groups()
        return pickle.loads(pickle.dumps(A())).depth(), pg_collection.dp.size()
""", "f()", follows=False)  # fmt: skip
case("dataclass, slots and mixin", """
    @dataclasses.dataclass(frozen=True)
    class Config:
        x: int = 1
        def _size(self): return TP()
        def size(self): return self._size()
    class Slotted:
        __slots__ = ("x",)
        def __init__(self): self.x = 1
        def size(self): return PP()
    class SizeMixin:
        def size(self): return PP()
    class Mixed(SizeMixin, dict):
        pass
    OBJECTS = Config(), Slotted(), Mixed(a=1)
""", "[o.size(**given) for o in OBJECTS], dataclasses.astuple(Config())")  # fmt: skip
case("method called on a known class", """
    @dataclasses.dataclass
    class A:
        def size(self): return TP()
    def f():
        a = A()
        return a.size(), A().size(), A.size(a)
""")  # fmt: skip
case("overrides of a method", """
    @dataclasses.dataclass
    class A:
        def _size(self): return TP()
        def size(self): return self._size()
    class B(A):
        def _size(self): return 0
    def f(): return A().size(), B().size()
""", follows=False)  # fmt: skip
case("decorators", """
    def fixed(function):
        return lambda x: function(x)
    def passing(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)
        return wrapper
    @fixed
    def a(x): return TP()
    @passing
    @torch.no_grad()
    def c(): return TP()
    def f(): return a(1), c()
""", follows=False)  # fmt: skip
case("a cached function", """
    @functools.cache
    def b(): return PP()
    def f(): return b(), TP()
""", follows=False)  # fmt: skip
case("autograd that reads in backward", """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, extra=2):
            return x * TP() * extra
        @staticmethod
        def backward(ctx, grad):
            return (grad * PP(), None)
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1
        @staticmethod
        def backward(ctx, grad):
            return grad * TP()
    def f():
        x = torch.ones(1, requires_grad=True)
        y = Shift.apply(Scale.apply(x)) + Scale.apply(x, 3)
        y.backward()
        return y.item(), x.grad.item()
""", follows=False)  # fmt: skip
case("partial fallback", """
    def inner(): return CP(), mpu.get_data_parallel_group()
    def f(pg_collection=None):
        if pg_collection is None:
            pg_collection = ProcessGroupCollection.use_mpu_process_groups(required_pgs=["dp"])
        return pg_collection.dp.size(), PP(), deeper()
    def deeper(): return TP(), mpu.get_data_parallel_group()
""", follows=False)  # fmt: skip
case("partial fallback is handed on", """
    def inner(pg_collection): return pg_collection.dp.size(), PP()
    def f(pg_collection=None):
        pg_collection = pg_collection or ProcessGroupCollection.use_mpu_process_groups(["dp"])
        return inner(pg_collection)
""", follows=False)  # fmt: skip
case("fallback on an attribute", """
    class A:
        def __init__(self, pg_collection=None):
            if pg_collection is None:
                pg_collection = ProcessGroupCollection.use_mpu_process_groups(["dp"])
            self.pg_collection = pg_collection
        def sizes(self): return TP(), PP(), self.pg_collection.dp.size()
""", "A(**given).sizes()", follows=False)  # fmt: skip
case("attribute set before the fallback", """
    class A:
        def __init__(self, pg_collection=None):
            self.pg_collection = pg_collection
            pg_collection = pg_collection or ProcessGroupCollection.use_mpu_process_groups(["dp"])
        def size(self): return TP()
""", "A(**given).size()")  # fmt: skip
case("hand-built fallback", """
    def f(pg_collection=None):
        if pg_collection is None:
            pg_collection = ProcessGroupCollection()
            pg_collection.tp = mpu.get_tensor_model_parallel_group()
        return pg_collection.tp
""")  # fmt: skip
case("fallback idioms", """
    def a(pg_collection=None):
        if pg_collection is not None:
            size = pg_collection.tp.size()
            depth = pg_collection.pp.size()
        else:
            size = TP()
            depth = PP()
        return size, depth
    def b(pg_collection=None):
        return pg_collection.tp if pg_collection else mpu.get_tensor_model_parallel_group()
    def c(cp_group=None):
        if cp_group is None:
            cp_group = mpu.get_context_parallel_group()
        return cp_group, mpu.get_context_parallel_rank()
    def f(): return a(), b(), c()
""", follows="assumed")  # fmt: skip
case("callee that was migrated by hand", """
    def done(x, pg_collection=None):
        return (pg_collection or ProcessGroupCollection.use_mpu_process_groups()).pp.size()
    def older(pg_collection=None):
        return pg_collection.cp.size() if pg_collection else CP()
    def f(): return TP(), done(1), older()
""")  # fmt: skip
case("unguarded shim", """
    def use(pg_collection): return pg_collection.pp.size()
    def g():
        pg_collection = ProcessGroupCollection.use_mpu_process_groups()
        return use(pg_collection), TP()
    def f(): return g(), ProcessGroupCollection.use_mpu_process_groups(["dp"]).dp
""")  # fmt: skip
case("collection sent through **kwargs", """
    def inner(pg_collection=None): return pg_collection.pp.size() if pg_collection else PP()
    def f(**kwargs): return TP(), inner(**kwargs)
""")  # fmt: skip
case("partial collection that used to be swallowed", """
    def layer(**unused): return PP()
    def f():
        groups = ProcessGroupCollection.use_mpu_process_groups(["dp"])
        return [build(pg_collection=groups) for build in [layer]]
""", follows=False)  # fmt: skip
case("expert group under the dense name", """
    class Layer:
        def __init__(self, tp_group): self.tp_group = tp_group
        def size(self): return TP()
    def f(): return Layer(mpu.get_expert_model_parallel_group()).size()
""")  # fmt: skip
case("fallback that nothing asks without a grid", """
    class A:
        def __init__(self):
            self.pg_collection = ProcessGroupCollection.use_mpu_process_groups(["tp"])
    def branch(x, pg_collection=None):
        pg_collection = pg_collection or ProcessGroupCollection.use_mpu_process_groups(["tp"])
        return pg_collection.tp.size() if x else 1
    def early(x, pg_collection=None):
        if pg_collection is None:
            pg_collection = ProcessGroupCollection.use_mpu_process_groups(["tp"])
        if not x:
            return 1
        return pg_collection.tp.size()
    def bare(): return ProcessGroupCollection.use_mpu_process_groups(["pp"]).pp
    def f(): return A().pg_collection.tp, branch(0), early(0), bare()
""", follows=False)  # fmt: skip
case("callees that the project patches", """
    from unittest import mock
    import lib
    def f():
        lib.a = lambda: 7
        setattr(lib, "b", lambda: 8)
        lib.A._size = lambda self: 9
        with mock.patch("lib.c", lambda: 10):
            return lib.outer(), lib.A().size()
""", follows=False, lib="""
    def a(): return TP()
    def b(): return TP()
    def c(): return TP()
    def outer(): return a(), b(), c()
    @dataclasses.dataclass
    class A:
        def _size(self): return TP()
        def size(self): return self._size()
""")  # fmt: skip
case("a method that an instance replaces", """
    @dataclasses.dataclass
    class A:
        def _size(self): return TP()
        def size(self): return self._size()
        def pin(self): self._size = lambda: 9
    def f():
        a = A()
        a.pin()
        return a.size()
""", follows=False)  # fmt: skip
_MOCKED = {
    "an accessor": 'mock.patch("megatron.core.parallel_state.NAME", return_value=7)',
    "an accessor, by object": 'mock.patch.object(mpu, "NAME", lambda: 7)',
    "an accessor, through a module": 'mock.patch("lib.mpu.NAME", return_value=7)',
    "the module": 'mock.patch("lib.mpu", mock.Mock(NAME=lambda: 7, is_pipeline_last_stage=int))',
}
for _name, _patch in _MOCKED.items():
    case(f"mock of {_name}", f"""
        from unittest import mock
        import lib
        def f():
            with {_patch.replace("NAME", "get_pipeline_model_parallel_world_size")}:
                return lib.depth(), lib.is_last()
    """, follows=False, lib="""
        def depth(): return PP()
        def is_last(): return mpu.is_pipeline_last_stage()
    """)  # fmt: skip
case("mock of a module that is imported on use", """
    from unittest import mock
    def g():
        from megatron.core import mpu
        return mpu.get_model_parallel_group()
    def f():
        with mock.patch("megatron.core.mpu", mock.Mock(get_model_parallel_group=int)):
            return g()
""", follows=False)  # fmt: skip
for _target in ("ProcessGroupCollection", "ProcessGroupCollection.use_mpu_process_groups"):
    case(f"mock of {_target}", f"""
        from unittest import mock
        import lib
        def f():
            with mock.patch("lib.{_target}"):
                return isinstance(lib.size(), mock.Mock)
    """, "f()", follows=False, lib="""
        def size(pg_collection=None):
            if pg_collection is None:
                pg_collection = ProcessGroupCollection.use_mpu_process_groups(["tp"])
            return pg_collection.tp.size()
    """)  # fmt: skip
case("a method that drops or replaces self", """
    class A:
        def __init__(self): pass
        def a(self):
            del self
            return TP()
        def b(self):
            self = None
            return PP()
    def f(): return A().a(), A().b()
""")  # fmt: skip
case("methods lent to other classes", """
    class A:
        def __init__(self): self.n = 1
        def size(self): return TP()
        def depth(self): return PP()
    class B:
        size = A.size
        def depth(self): return A.depth(self)
    def f(): return B().size(), B().depth()
""", follows=False)  # fmt: skip
case("subclasses that are records or frozen", """
    class A:
        def size(self): return TP()
    @dataclasses.dataclass
    class Record(A):
        x: int = 1
    class B:
        def __init__(self): pass
        def size(self): return PP()
    class Frozen(B):
        def __setattr__(self, name, value): raise TypeError(name)
    def f(): return Record().size(), Frozen().size()
""")  # fmt: skip
case("a required group that callers give as None", """
    def depth(pp_group): return PP()
    class A:
        def __init__(self, cp_group): self.cp_group = cp_group
        def size(self): return CP()
    def f(group=None): return depth(None), A(cp_group=group).size()
""")  # fmt: skip
case("wrapper module", """
    import state
    def f():
        return (state.get_data_parallel_world_size(), state.get_tensor_model_parallel_rank(),
                state.is_pipeline_last_stage())
""", state="""
    def get_data_parallel_world_size(): return 100 * mpu.get_data_parallel_world_size()
    def __getattr__(name):
        if name == "forbidden":
            raise AttributeError(name)
        return getattr(mpu, name)
""", follows="assumed")  # fmt: skip
case("the fallback's result does not go on in the argument's place", """
    from pgcollection import resolve_process_groups
    def inner(): return PP()
    def earlier(*, pg_collection=None):
        pg_collection = resolve_process_groups(pg_collection, owner="earlier", required=["tp"])
        return pg_collection.tp.size(), inner()
    def looped():
        sizes = []
        for _ in range(2):
            sizes += [inner()]
            sizes += [TP()]
        return sizes
    def late():
        depth = lambda: inner()
        return TP(), depth()
    class A:
        def __init__(self): self.size = TP()
        def depth(self): return PP()
    def f(): return TP(), earlier(), looped(), late(), A().depth()
""", follows=False)  # fmt: skip
case("**kwargs that go to a base class that takes the collection", """
    class Base:
        def __init__(self, x=0, pg_collection=None):
            self.depth = pg_collection.pp.size() if pg_collection else PP()
    class A(Base):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.size = TP()
    class B(Base):
        def size(self): return TP()
""", "[(a := A(x=1, **given)).depth, a.size, B(**given).depth]")  # fmt: skip
case("**kwargs that pass through a class in between", """
    class Base:
        def __init__(self, x): self.depth = PP()
    class Middle(Base):
        def __init__(self, **kwargs): super().__init__(**kwargs)
    class A(Middle):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.size = TP()
    def f(): return A(x=1).depth, A(x=1).size, Middle(x=1).depth
""")  # fmt: skip
case("a class that inherits its __init__", """
    class Base:
        def __init__(self, x): self.x = x
    class A(Base):
        def size(self): return self.x * TP()
    class B(A):
        def depth(self): return PP()
    def f(): return A(2).size(), B(x=3).size(), B(1).depth()
""", follows=False)  # fmt: skip
case("closures that run within their function", """
    def f():
        size = TP()
        def inner(): return PP() + size
        return inner()
""")  # fmt: skip
case("a table of functions", """
    def size(): return TP()
    def depth(): return PP()
    TABLE = {"size": size, "depth": depth}
    def f():
        chosen = TABLE.get("depth")
        return TP(), TABLE["size"](), chosen()
""", follows="assumed")  # fmt: skip
case("calls into Megatron", """
    from megatron.core.tensor_parallel import split_tensor_into_1d_equal_chunks
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
    CONFIG = TransformerConfig(
        num_layers=6, hidden_size=8, num_attention_heads=1,
        pipeline_model_parallel_size=3, pipeline_dtype=torch.float32,
    )
    def f():
        offset = get_transformer_layer_offset(CONFIG)
        return offset, split_tensor_into_1d_equal_chunks(torch.arange(8)).tolist()
""")  # fmt: skip
case("compiled functions", """
    def helper(x): return x * PP()
    @torch.compile(fullgraph=True, backend="eager")
    def decorated(x): return helper(x) * TP()
    def wrapped(x): return x * TP()
    def f():
        compiled = torch.compile(wrapped, fullgraph=True, backend="eager")
        torch.compiler.reset()
        return decorated(torch.ones(1)).item(), compiled(torch.ones(1)).item()
""", follows=False)  # fmt: skip
case("autograd", """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, extra=2):
            ctx.depth = PP()
            return x * TP() * extra
        @staticmethod
        def backward(ctx, grad):
            return (grad * ctx.depth * ctx.needs_input_grad[0], None)
    def f():
        x = torch.ones(1, requires_grad=True)
        y = Scale.apply(x) + Scale.apply(x, 3)
        y.backward()
        return y.item(), x.grad.item()
""")  # fmt: skip
case("autograd that unpacks needs_input_grad", """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return x * y * TP()
        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.needs_input_grad
            return grad * a, grad * b
    def f():
        x = torch.ones(1, requires_grad=True)
        Scale.apply(x, x).backward()
        return x.grad.item()
""", follows=False)  # fmt: skip
case("a parameter that is another group", """
    def g(cp_group, tp_group): return TP(), CP(), cp_group.size(), tp_group.size()
    def f(): return g(mpu.get_model_parallel_group(), mpu.get_expert_model_parallel_group())
""")  # fmt: skip
case("a flag that is named as a group", """
    def g(is_expert_group):
        if is_expert_group:
            return mpu.get_expert_data_parallel_group()
        return mpu.get_data_parallel_group()
    def f(): return g(True), g(False)
""")  # fmt: skip
case("a fallback for one group beside a read", """
    def f(group=None):
        size = PP()
        group = group or mpu.get_tensor_model_parallel_group()
        return size, group
""")  # fmt: skip
case("a group that may be None is handed on", """
    from megatron.core.tensor_parallel import split_tensor_into_1d_equal_chunks as split
    def f(group=None): return TP(), split(torch.arange(8), tp_group=group).tolist()
""", follows=False)  # fmt: skip
case("a stage test beside a send", """
    from megatron.core.inference.communication_utils import send_to_next_pipeline_rank
    def f():
        if not mpu.is_pipeline_first_stage():
            send_to_next_pipeline_rank(torch.ones(1))
        return PP()
""")  # fmt: skip
case("a Gloo group beside the size", """
    def f(): return mpu.get_data_parallel_group_gloo().size() / mpu.get_data_parallel_world_size()
""", follows=False)  # fmt: skip
case("a callback whose receiver reads its name", """
    def size(): return TP()
    def timed(step_func): return step_func.__name__, step_func()
    def f(): return PP(), timed(step_func=size)
""", follows=False)  # fmt: skip
case("an object with one method that is left", """
    class A:
        def __init__(self): self.size = TP()
        def depth(self): return PP()
        def gloo(self): return mpu.get_data_parallel_group_gloo()
    def f():
        objects = [A()]
        return [(a.size, a.depth(), a.gloo()) for a in objects]
""", follows=False)  # fmt: skip
case("a size that answers before there is a job, beside its group", """
    def f():
        if CP() > 1:
            return mpu.get_context_parallel_group()
""", follows="assumed")  # fmt: skip
case("**kwargs that are kept", """
    def inner(pg_collection=None): return pg_collection.pp.size() if pg_collection else PP()
    def f(**kwargs):
        options = dict(kwargs)
        return TP(), inner(**options)
""", "f(pg_collection=oracle.other)", follows=False)  # fmt: skip
case("a rank that may be None is handed on", """
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
    CONFIG = TransformerConfig(
        num_layers=6, hidden_size=8, num_attention_heads=1,
        pipeline_model_parallel_size=3, pipeline_dtype=torch.float32,
    )
    def offset(pp_rank=None): return get_transformer_layer_offset(CONFIG, pp_rank=pp_rank)
    def f(): return TP(), offset()
""", follows=False)  # fmt: skip
case("methods of an annotated object and of a list's members", """
    class Shard:
        def size(self): return TP()
    class Whole:
        def __init__(self): self.parts = [Shard()]
        def size(self): return sum(part.size() for part in self.parts) * PP()
    def one(shard: "Shard"): return shard.size() * PP()
    def f(): return one(Shard()), Whole().size()
""", follows="assumed")  # fmt: skip
case("an object whose attributes are listed", """
    class Config:
        def __init__(self): self.x = 1
        def size(self): return TP()
    def f(): return vars(Config()), Config().size()
""")  # fmt: skip
case("an object whose attributes are listed out of sight", """
    import json
    class A:
        def __init__(self): self.x = 1
        def size(self): return TP()
    class B:
        def __init__(self):
            "Only a docstring."
        def size(self): return PP()
""", "json.dumps([A(), B()], default=vars), A(**given).size(), B(**given).size()")  # fmt: skip
case("docstrings that share their line", """
    class A:
        def __init__(self): "Alone."
        def size(self): return TP()
    class B:
        def __init__(self): "With code."; self.x = 1; self.depth = PP()
        def size(self): return TP()
    class C:
        def __init__(self):
            "With code."; self.x = 1  # And a comment.
        def size(self): return TP()
    def f(): return A().size(), B().size(), B().depth, C().size(), B.__init__.__doc__
""")  # fmt: skip
case("a comment that ends in a backslash", """
    def g():
        # size = 1 + \\
        size = TP()
        return size
    def f():
        # size = 1 + \\
        size = 2
        return size * PP(), g()
""")  # fmt: skip
case("methods that run before the base's __init__", """
    class Base(torch.nn.Module):
        def __init__(self, x):
            super().__init__()
            self.x = x
        def size(self): return TP()
    class A(Base):
        def __init__(self): super().__init__(self.depth())
        def depth(self): return PP()
    class B(Base):
        def __init__(self):
            size = self.size()
            super().__init__(size)
    def f(): return A().x, A().size(), B().x
""")  # fmt: skip
case("a handler of other errors, and one that reads the message", """
    def g():
        try:
            return TP()
        except RuntimeError:
            return "out of memory"
    def f():
        try:
            return g()
        except AssertionError as error:
            return "not initialized" in str(error)
""")  # fmt: skip
case("a read that is kept in a global", """
    SIZE, SIZES = None, {}
    def a():
        global SIZE
        if SIZE is None:
            SIZE = TP()
        return SIZE
    def b():
        if "pp" not in SIZES:
            SIZES["pp"] = PP()
        return SIZES["pp"]
    def f(): return a()
    def g(): return b()
""", "f.__kwdefaults__, g.__kwdefaults__")  # fmt: skip
GET_MODEL = """
    def f(provider, vp_size):
        if PP() > 1 and vp_size is not None:
            model = []
            for i in range(vp_size):
                pre_process = mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=i)
                post_process = mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=i)
                model.append(provider(pre_process, post_process, i))
            return model
        return [provider(mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage(), None)]
"""
case("the loop over virtual stages", GET_MODEL, "[f(lambda *a: a, n, **given) for n in (2, None)]")
case("a loop over too many stages", GET_MODEL, "f(lambda *a: a, 3)", follows=False)


def _run_all():
    oracle, failures = Oracle(), {}
    for name, (files, call, follows) in CASES.items():
        for flags in [()] if follows is True else [(), ("--unsafe-fixes",)]:
            try:
                must_follow = bool(flags) if follows == "assumed" else follows
                oracle.compare(files, call, *flags, follows=must_follow)
            except Exception:
                failures[name, bool(flags)] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures():
    return run_on_ranks(_run_all, 1, timeout=600)[0]


#: These break, on purpose, an assumption that --unsafe-fixes states.
BREAK_ASSUMPTIONS = {
    "a loop over too many stages",
    "**kwargs that are kept",
    "partial fallback is handed on",
    "overrides",
    "decorators",
    *(name for name in CASES if name.startswith(("mock of a", "mock of the"))),
    "fallback is not stored in a copied object",
}


@pytest.mark.parametrize("name", CASES)
def test_default_fixes(failures, name):
    assert (name, False) not in failures, failures[name, False]


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, (*_, follows) in CASES.items()
        if follows is not True and name not in BREAK_ASSUMPTIONS
    ],
)
def test_unsafe_fixes(failures, name):
    assert (name, True) not in failures, failures[name, True]


@pytest.mark.parametrize("name", sorted(BREAK_ASSUMPTIONS))
def test_the_assumptions_matter(failures, name):
    assert (name, True) in failures
