#!/usr/bin/env bash
# torchrun with N real NCCL ranks that share GPU 0:  benchmarks/one_gpu.sh N script.py [arguments]
#
# NCCL refuses two ranks on one GPU of one host, so each rank poses as a host of its own and they
# talk over loopback sockets. Results are real; bandwidth is that of sockets, not NVLink.
set -euo pipefail
ranks=$1
shift
export NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_IB_DISABLE=1
export OMP_NUM_THREADS=1
# setpriv ends the ranks if a timeout kills torchrun, which starts each in a session of its own.
exec python3 -m torch.distributed.run --nproc-per-node "$ranks" \
  --master-addr 127.0.0.1 --master-port "${PORT:-29500}" --no-python \
  bash -c 'NCCL_HOSTID="rank$RANK" LOCAL_RANK=0 exec setpriv --pdeathsig KILL python3 "$@"' rank "$@"
