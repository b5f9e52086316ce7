import os
import sys

from hypothesis import HealthCheck, settings

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# Most tests run on the CPU, and in this very process. The NCCL tests give their jobs the GPU back.
if "TORCHELASTIC_RUN_ID" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Those jobs start `python3`, which must be this one although its environment is not activated.
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
