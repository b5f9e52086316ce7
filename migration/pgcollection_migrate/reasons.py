"""Why a read keeps its accessor or is left alone, and the assumptions that lift some reasons."""

from __future__ import annotations

import dataclasses
import enum


class Assumption(enum.Enum):
    """Something that cannot be seen in the code, and that the user may vouch for."""

    GRID_INITIALIZED = "grid-initialized"
    NO_OVERRIDES = "no-overrides"
    COMPLETE_COLLECTIONS = "complete-collections"
    MATCHING_CONFIG = "matching-config"
    FLEXIBLE_SIGNATURES = "flexible-signatures"

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Assumption.GRID_INITIALIZED: "the global grid exists whenever code runs without a collection",
    Assumption.NO_OVERRIDES: "no patch, setter or wrapper changes what an accessor answers",
    Assumption.COMPLETE_COLLECTIONS: (
        "a collection that the code already has is of the grid meant, and holds every field"
    ),
    Assumption.MATCHING_CONFIG: "a config or loop at hand has the grid's number of virtual stages",
    Assumption.FLEXIBLE_SIGNATURES: (
        "no decorator, override or forwarded `**kwargs` out of sight minds a new keyword argument"
    ),
}


@dataclasses.dataclass(frozen=True)
class Reason:
    #: The value of "reason" in the JSON.
    label: str
    why: str
    #: The edit to make by hand.
    remedy: str
    assumption: Assumption | None = None
    #: Whether a conditional expression that keeps the accessor avoids the trouble.
    allows_conditional: bool = False


# What no collection can express.
NO_FIELD = Reason(
    "no-field",
    "no field holds this on every release",
    "pass the value in; the builder's extras hold the groups that a collection lacks",
)
VIRTUAL_STAGE = Reason(
    "virtual-stage",
    "a collection does not know the virtual pipeline",
    "use config.virtual_pipeline_model_parallel_size, and pass vp_stage down",
)
NOT_CALLED = Reason(
    "not-called",
    "it is not called here",
    "hand over the group, or a function that reads a collection",
)
ARGUMENTS = Reason(
    "arguments",
    "its arguments are not literals, or differ in meaning between releases",
    "pass them as literal keywords, or choose the field yourself",
)
F_STRING = Reason(
    "f-string",
    "a rewrite would change or break this f-string",
    "read the value into a variable first",
)
FALLBACK = Reason(
    "fallback",
    "it is a fallback that the helper cannot replace exactly",
    "delete it once every caller passes a group",
)
MEANS_THE_GLOBALS = Reason(
    "means-the-globals",
    "the code binds the global grid here, or compares it with a group",
    "use the collection that is bound, or silence the read with a comment",
)

# Why a function cannot get a collection.
OUTSIDE_FUNCTION = Reason(
    "outside-function",
    "it is outside any function",
    "build the collection here, or move the code into a function that takes one",
)
FIXED_SIGNATURE = Reason(
    "fixed-signature",
    "the function cannot take another argument, or no caller could pass one",
    "keep the collection on an object that the function already gets",
)
HANDED_OVER = Reason(
    "fixed-signature",
    "the function is handed over as a callback, and its receiver would pass no collection",
    "add the parameter, and hand over `functools.partial(..., pg_collection=pg_collection)`",
)
AUTOGRAD = Reason(
    "autograd",
    "this autograd function is not of a form that can take another input",
    "pass the group to `apply`, keep it on ctx, and return one more None from `backward`",
)
TEST = Reason("test", "it is in a test", "use the `grid_pg_collection` fixture")
NAME_TAKEN = Reason(
    "name-taken",
    "the code already has a collection, or that name, in a way that cannot be followed",
    "use the collection that it has, or rename the variable",
)
HAS_ANOTHER_SOURCE = Reason(
    "has-another-source",
    "the project already keeps the collection on a model or a config that this code has",
    "take it from there, with no new parameter",
)
BUILDS_COLLECTION = Reason(
    "builds-collection",
    "the function builds its own collection from the globals",
    "replace that code with one call of `resolve_process_groups`",
)
SETS_UP_GRID = Reason(
    "sets-up-grid",
    "the function is an entry point, or sets up the global grid",
    "use the collection that `pgcollection.initialize_model_parallel` returns",
)
ASKS_FOR_GRID = Reason(
    "asks-for-grid",
    "the function asks whether there is a global grid",
    "ask only when there is no collection: `pg_collection is not None or is_initialized()`",
)
FOREIGN_BASE = Reason(
    "foreign-base",
    "the class's base is another library's Megatron code, which stays on the global grid",
    "make and run the object under `pgcollection.use_process_groups`",
)
INHERITS_INIT = Reason(
    "inherits-init",
    "the class inherits an `__init__` that keeps no collection",
    "add `pg_collection=None` to that `__init__`, and keep it as `self._pg_collection`",
)
HANDS_ON_NONE = Reason(
    "hands-on-none",
    "the argument may be None, for which Megatron asks the global grid",
    "give it the collection's field in that case",
)
STORED_GLOBALLY = Reason(
    "stored-globally",
    "the function sets a global, in which one grid's value would serve the others too",
    "keep the value on an object that belongs to one grid",
)
NOT_REWRITTEN = Reason("file", "the file could not be rewritten", "see the error for this file")
SHARED_CODE = Reason(
    "shared-code",
    "this code also serves back ends other than Megatron, so the argument stops here",
    "where the Megatron back end is chosen, bind the collection with `functools.partial`, "
    "or run this code under `pgcollection.use_process_groups`",
)
DECORATOR = Reason(
    "decorator",
    "a decorator may fix the function's signature",
    "add `pg_collection=None` if the decorator passes it on",
    Assumption.FLEXIBLE_SIGNATURES,
)
FORWARDED_KWARGS = Reason(
    "forwarded-kwargs",
    "a new parameter would take `pg_collection` out of the forwarded **kwargs",
    "add the parameter, and pass it on if the callee takes it",
    Assumption.FLEXIBLE_SIGNATURES,
)

# Why the collection at hand may not do.
FALLBACK_LACKS_IT = Reason(
    "fallback-lacks-it",
    "the fallback collection at hand lacks fields that may be needed",
    "list those fields in the fallback, or give the fallback a name of its own",
)
LOCAL_COLLECTION = Reason(
    "local-collection",
    "the collection at hand may be of another grid",
    "use it if it is of the grid meant",
    Assumption.COMPLETE_COLLECTIONS,
)
PARTIAL_COLLECTION = Reason(
    "partial-collection",
    "the collection that arrives here may lack a field",
    "add the fields to the project's partial collections, then use it",
    Assumption.COMPLETE_COLLECTIONS,
)

# Why the helper may answer differently from the accessor.
EARLY_ANSWER = Reason(
    "early-answer",
    "the code may run before the grid exists, where the helper raises",
    "call `resolve_process_groups` once, and use the collection's fields",
    Assumption.GRID_INITIALIZED,
    allows_conditional=True,
)
OPTIONAL_GROUP = Reason(
    "optional-group",
    "the accessor asserts where the field is None",
    "use the collection's field, and test it for None",
    allows_conditional=True,
)
USED_AS_TEST = Reason(
    "used-as-test",
    "the code tests whether there is a global grid",
    "test `pg_collection` for None instead",
    allows_conditional=True,
)
CAUGHT_BY_CALLER = Reason(
    "caught-by-caller",
    "a caller catches AssertionError, and the helper raises RuntimeError",
    "catch both, then use the helper",
    Assumption.GRID_INITIALIZED,
    allows_conditional=True,
)
NO_PLACE = Reason(
    "no-place",
    "the read runs later than its statement, or while the grid may change",
    "call `resolve_process_groups` once, ahead of the reads, and use its fields",
    allows_conditional=True,
)
OVERRIDDEN = Reason(
    "overridden",
    "the project overrides the accessor's answer, with a `set_*` function or a patch",
    "use the collection's field if the override equals it",
    Assumption.NO_OVERRIDES,
)
WRAPPER = Reason(
    "wrapper",
    "the project's own code stands between the read and Megatron",
    "use the collection's field, if that code only hands out Megatron's answer",
    Assumption.NO_OVERRIDES,
)

# Why a call cannot be given an argument.
CALL_FORM = Reason(
    "call-form", "an argument cannot safely be added to this call", "pass the argument by hand"
)
UNPACKED = Reason(
    "unpacked",
    "the call unpacks arguments that may hold the group already",
    "pass the group or the collection by name",
    Assumption.FLEXIBLE_SIGNATURES,
)
REPLACED = Reason(
    "replaced",
    "the project patches other code into the callee's place",
    "add the argument to that code too, then pass it here",
)


def other_read(cause: Reason, place: str) -> Reason:
    """Why code is left along with that at ``place``."""
    return Reason(
        "other-read",
        "code that it belongs with stays on the global grid, and the two grids must not mix",
        f"start at {place}: {cause.why}; {cause.remedy}",
        cause.assumption,
    )
