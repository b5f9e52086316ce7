"""Why a read or a call is left alone, and what to do about it by hand."""

from __future__ import annotations

import enum


class Reason(enum.Enum):
    """A reason with an ``assumption`` gives way to ``--unsafe-fixes``."""

    def __init__(self, why: str, remedy: str, assumption: str = "") -> None:
        self.why = why
        self.remedy = remedy
        self.assumption = assumption

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")

    NO_FIELD = (
        "no field holds this on every release",
        "pass the value in; the builder's extras hold the groups that a collection lacks",
    )
    VIRTUAL_STAGE = (
        "a collection does not know the virtual pipeline",
        "use config.virtual_pipeline_model_parallel_size, and pass vp_stage down",
    )
    PRIVATE_GLOBAL = (
        "it is a private global",
        "read the collection's field; replace writes with `use_process_groups`",
    )
    NOT_CALLED = (
        "it is not called here",
        "hand over the group, or a function that reads a collection",
    )
    ARGUMENTS = (
        "its arguments are not literals, or differ in meaning between releases",
        "pass them as literal keywords, or choose the field yourself",
    )
    OUTSIDE_FUNCTION = (
        "it is outside any function",
        "build the collection here, or move the code into a function that takes one",
    )
    FIXED_SIGNATURE = (
        "the function cannot take another argument",
        "keep the collection on an object that the function already gets",
    )
    AUTOGRAD = (
        "this autograd function is not of a form that can take another input",
        "pass the group to `apply`, keep it on ctx, and return one more None from `backward`",
    )
    TEST = (
        "it is in a test",
        "use the `grid_pg_collection` fixture",
    )
    NAME_TAKEN = (
        "a name that the rewrite needs means something else here",
        "rename that variable, or use the collection that it holds",
    )
    F_STRING = (
        "a rewrite would change or break this f-string",
        "read the value into a variable first",
    )
    FALLBACK = (
        "it is a fallback that the helper cannot replace exactly",
        "delete it once every caller passes a group",
    )
    NOT_IN_PATHS = (
        "the file to change is not among the paths given",
        "run `fix` on the whole project",
    )
    OVERRIDE_LACKS_IT = (
        "an override of the callee does not take `pg_collection`",
        "add the argument to every override, then pass it here",
    )
    REPLACED = (
        "the project patches other code into the callee's place",
        "add the argument to that code too, then pass it here",
    )
    CALL_FORM = (
        "an argument cannot safely be added to this call",
        "pass `pg_collection` by hand",
    )
    CALLBACK = (
        "the function is handed over, not called",
        "hand over `functools.partial(..., pg_collection=pg_collection)`",
    )
    MEANS_THE_GLOBALS = (
        "the code binds the global grid here, or compares it with a group",
        "use the collection that is bound, or silence the read with a comment",
    )
    ENTRY_POINT = (
        "the caller sets up the global grid",
        "pass the collection that `pgcollection.initialize_model_parallel` returns",
    )
    MANY_CALLERS = (
        "it has so many callers that an argument on each would be a poor design",
        "hand its objects the collection in one place",
    )
    BUILDS_COLLECTION = (
        "the function builds its own collection from the globals",
        "replace that code with one call of `resolve_process_groups`",
    )
    FALLBACK_LACKS_IT = (
        "the fallback collection at hand may lack fields that are needed",
        "list those fields in the fallback, then use the collection",
    )
    SETS_UP_GRID = (
        "the function itself sets up or destroys the global grid",
        "use the collection that `pgcollection.initialize_model_parallel` returns",
        "a collection passed to it is the grid that it sets up",
    )
    DECORATOR = (
        "a decorator may fix the function's signature",
        "add `pg_collection=None` if the decorator passes it on",
        "the decorator passes keyword arguments on",
    )
    FORWARDED_KWARGS = (
        "a new parameter would take `pg_collection` out of the forwarded **kwargs",
        "add the parameter, and pass it on if the callee takes it",
        "no caller sends `pg_collection` through these **kwargs",
    )
    LOCAL_COLLECTION = (
        "the local `pg_collection` may be of another grid",
        "use its field if it is the grid meant",
        "the local `pg_collection` is the grid meant, and holds the field",
    )
    CONFIG_AT_HAND = (
        "the config at hand may differ from the global grid",
        "use its `virtual_pipeline_model_parallel_size`",
        "the config has the grid's number of virtual stages",
    )
    PARTIAL_COLLECTION = (
        "the project makes collections that lack the field, and one may arrive here",
        "add the field to those collections, then use it",
        "every collection that arrives holds the field",
    )
    PUBLIC_METHOD = (
        "a subclass outside the project may override the callee",
        "pass `pg_collection` once every override takes it",
        "no subclass outside the project overrides the callee",
    )
    KEPT_BY_CALLEE = (
        "the callee would keep a fallback collection, or act on it unlike on None",
        "pass `pg_collection` by hand",
        "the callee's object is neither pickled nor deep-copied",
    )
    EARLY_ANSWER = (
        "the accessor answers before initialisation, where the helper raises",
        "use the collection's field",
        "the grid is initialised whenever the read runs",
    )
    OVERRIDDEN = (
        "the project overrides this accessor's answer, with a `set_*` function or a mock",
        "use the collection's field if the override equals it",
        "no override differs from the real group",
    )
    WRAPPER = (
        "the project's own code stands between the read and Megatron",
        "use the collection's field",
        "that code always hands out Megatron's accessor",
    )
    OPTIONAL_GROUP = (
        "the accessor asserts where the field is None",
        "use the collection's field, and test it for None",
        "nothing relies on that assertion",
    )
    CAUGHT_BY_CALLER = (
        "a caller catches AssertionError, and the helper raises RuntimeError",
        "catch both, then use the helper",
        "no caller catches the accessor's AssertionError",
    )
    NO_PLACE = (
        "the read is conditional or late, and the helper would stand twice in its expression",
        "give the read a statement of its own",
    )
    USED_AS_TEST = (
        "the code uses the accessor's None, 0 or AssertionError as a test",
        "test `pg_collection` for None instead",
    )
