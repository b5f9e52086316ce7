import os
import pickle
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

    # A forked rank is killed once it has reported, and a preflight's can write no file. So the
    # lines that it ran travel with its report, and its parent takes them in as it unpickles that.
    def _lines_run():
        return coverage.Coverage.current()._collector.data

    def _take_lines(lines, report):
        for file, numbers in lines.items():
            _lines_run().setdefault(file, set()).update(numbers)
        return pickle.loads(report)

    class _MeasuredReport:
        def __init__(self, rank_exit, pickled=fork._pickled):
            self.report = pickled(rank_exit)

        def __reduce__(self):
            return _take_lines, (dict(_lines_run()), self.report)

    fork._pickled = lambda rank_exit: pickle.dumps(_MeasuredReport(rank_exit))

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
