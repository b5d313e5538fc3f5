#!/bin/bash
# Trains on one node, in as many allocations as that takes: sbatch slurm.sbatch run.yaml
#SBATCH --nodes=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm signals this shell five minutes before the limit, and with SIGTERM when it preempts or cancels the job.
trap 'is_out_of_time=1; kill -USR1 $!' USR1
trap 'kill -TERM $!' TERM
shardpoint run "${1:-run.yaml}" --exit-zero-on-stop &
run=$!

# A signal ends a wait early.
while kill -0 $run 2>/dev/null; do wait $run; done
wait $run
code=$?

# 75 means that the state is saved, and that there is more to do. Slurm itself requeues a job that it has preempted.
if [ $code -eq 75 ] && [ -n "$is_out_of_time" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
