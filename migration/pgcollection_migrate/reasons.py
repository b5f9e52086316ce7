"""Why a read keeps its accessor or is left alone, and the assumptions that lift some reasons."""

import dataclasses
from typing import Self

#: What cannot be seen in the code, and the user may vouch for.
ASSUMPTIONS = {
    "grid-initialized": "the global grid exists whenever code runs without a collection",
    "no-overrides": "no patch, setter or wrapper changes what an accessor answers",
    "complete-collections": (
        "a collection that the code already has is of the grid meant, and holds every field"
    ),
    "matching-config": "a config or loop at hand has the grid's number of virtual stages",
    "flexible-signatures": (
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
    assumption: str | None = None
    #: Whether a conditional expression that keeps the accessor avoids the trouble.
    allows_conditional: bool = False

    @property
    def unliftable(self) -> Self:
        """For where the code shows that the assumption does not hold."""
        return dataclasses.replace(self, assumption=None)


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
PRIVATE_GLOBAL = Reason(
    "private-global",
    "it is a private global",
    "read the collection's field; replace writes with `use_process_groups`",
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
    "take the group or the collection from every caller, and delete it",
    allows_conditional=True,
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
CALLBACK = Reason(
    "callback",
    "the function is handed over as a callback, and its receiver would pass no collection",
    "hand over `functools.partial(..., pg_collection=pg_collection)`, and add that parameter",
)
AUTOGRAD = Reason(
    "autograd",
    "this autograd function, or its call, is not of a form that can take another input",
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
    assumption="flexible-signatures",
)
FORWARDED_KWARGS = Reason(
    "forwarded-kwargs",
    "a new parameter would take `pg_collection` out of the forwarded **kwargs",
    "add the parameter, and pass it on if the callee takes it",
    assumption="flexible-signatures",
)

# Why the collection at hand may not do.
FALLBACK_LACKS_IT = Reason(
    "fallback-lacks-it",
    "the fallback collection at hand lacks fields that may be needed",
    "list those fields in the fallback, or give the fallback a name of its own",
)
DOUBTFUL_COLLECTION = Reason(
    "local-collection",
    "the collection at hand may be of another grid, or lack a field",
    "use it if it is of the grid meant, once the project's partial collections hold the field",
    assumption="complete-collections",
)
KEPT_BY_CALLEE = Reason(
    "kept-by-callee",
    "the new object would keep real groups, and could then be neither pickled nor copied",
    "pass `pg_collection` by hand",
    assumption="complete-collections",
)

# Why the helper may answer differently from the accessor.
EARLY_ANSWER = Reason(
    "early-answer",
    "the code may run without a grid, where the helper raises, or after the grid has changed",
    "call `resolve_process_groups` once, and use the collection's fields",
    assumption="grid-initialized",
    allows_conditional=True,
)
CONFIG_AT_HAND = Reason(
    "config-at-hand",
    "the config or loop at hand may not have the global grid's number of virtual stages",
    "use its number",
    assumption="matching-config",
    allows_conditional=True,
)
USED_AS_TEST = Reason(
    "used-as-test",
    "the code counts on what Megatron does where the global grid, or a group of it, is missing",
    "ask Megatron only when `pg_collection` is None, and otherwise test the collection's field",
    allows_conditional=True,
)
OVERRIDDEN = Reason(
    "overridden",
    "the project overrides the accessor's answer, with a `set_*` function or a patch",
    "use the collection's field if the override equals it",
    assumption="no-overrides",
)
WRAPPER = Reason(
    "wrapper",
    "the project's own code stands between the read and Megatron",
    "use the collection's field, if that code only hands out Megatron's answer",
    assumption="no-overrides",
)

# Why a call cannot be given an argument.
UNPACKED = Reason(
    "unpacked",
    "the call unpacks arguments that may hold the group already",
    "pass the group or the collection by name",
    assumption="flexible-signatures",
)
OTHER_CALLEES = Reason(
    "other-callees",
    "the call may reach other code too: an override, a patch, or what a variable or a table holds",
    "pass the group or the collection, once each of them takes it",
    assumption="flexible-signatures",
)
OTHER_DEFAULT = Reason(
    "other-default",
    "the callee is not seen to take None for the global grid",
    "pass `pg_collection` if that is what the callee needs, or silence the call with a comment",
)
OTHER_RELEASE = Reason(
    "megatron-version",
    "not every release of megatron-core that `fix` writes for takes this argument",
    "require a later release, or call it under `pgcollection.use_process_groups`",
)
READS_ANYWAY = Reason(
    "reads-anyway",
    "no argument is seen to take the place of the global grid in the callee, or in what it builds",
    "pass it the groups that it takes, or call it under `pgcollection.use_process_groups`",
)
PROBED_SIGNATURE = Reason(
    "probed-signature",
    "the function asks whether the callee takes a group, so this call may be for an older release",
    "pass the group in the branch for the releases that take it",
)
GLOO_GROUPS = Reason(
    "gloo-groups",
    "before megatron-core 0.21, the optimizer refuses a collection together with Gloo groups",
    "pass `pg_collection` with `use_gloo_process_groups=False`",
)
SCHEDULE = Reason(
    "schedule",
    "the schedule needs the model's config, and no plain `model=` is at hand where it is chosen",
    "choose it with `pp_size` and `vp_size`, and call it with `pg_collection` and "
    "`p2p_communicator=P2PCommunicator(pg_collection.pp, config)`",
)
NEVER_PASSED = Reason("never-passed", "no caller has a collection", "pass one where it is called")


def other_read(cause: Reason, place: str) -> Reason:
    """Why code is left along with that at ``place``."""
    return Reason(
        "other-read",
        "code that it belongs with stays on the global grid, and the two grids must not mix",
        f"start at {place}: {cause.why}; {cause.remedy}",
        cause.assumption,
    )
