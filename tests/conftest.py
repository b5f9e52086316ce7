import os
import sys

from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# Most tests run on the CPU, and in this very process. The NCCL tests give their jobs the GPU back.
if "TORCHELASTIC_RUN_ID" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Those jobs start `python3`, which must be this one although its environment is not activated.
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

if "COVERAGE_RUN" in os.environ:
    import coverage

    from pgcollection.ranks import fork

    def _saving_coverage(rank_exit, pickled=fork._pickled):
        """A forked rank is killed once it has reported, and so never saves by itself."""
        measurement = coverage.Coverage.current()
        measurement.save()
        return pickled(rank_exit)

    fork._pickled = _saving_coverage

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws literals from whichever of our modules are loaded, so the examples would
# depend on the tests that ran before.
providers._get_local_constants = providers.Constants
