import os

from hypothesis import HealthCheck, settings

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# Ranks are forked, which CUDA does not survive. The NCCL tests give their own jobs the GPU back.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
