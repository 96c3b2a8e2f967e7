#!/usr/bin/env bash
# Runs a command beside a one-node SLURM cluster on loopback, and stops the cluster afterwards.
# Needs root, and Debian's slurm-wlm and munge. It touches nothing outside its own directory.
set -euo pipefail

if [[ $EUID -ne 0 ]] || ! command -v slurmctld munged >/dev/null; then
    echo "The cluster test needs root, and: apt-get install slurm-wlm munge" >&2
    exit 1
fi

cluster_directory=$(mktemp -d)
chmod 755 "$cluster_directory"
mkdir "$cluster_directory/state" "$cluster_directory/spool"
read -r controller_port node_port < <(python3 -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(server.getsockname()[1] for server in sockets))')

export SLURM_CONF=$cluster_directory/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=redomain
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$cluster_directory/munge.socket
StateSaveLocation=$cluster_directory/state
SlurmdSpoolDir=$cluster_directory/spool
SlurmctldPidFile=$cluster_directory/slurmctld.pid
SlurmdPidFile=$cluster_directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
MinJobAge=3600
KillWait=2
ReturnToService=2
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000 Gres=gpu:2
PartitionName=gpu Nodes=node Default=YES State=UP
CONF
# Two devices that SLURM takes for GPUs and torch does not, so that jobs must ask for one.
echo "Name=gpu File=/dev/null,/dev/zero" >"$cluster_directory/gres.conf"

# Inside a job, Snakemake's plugin clears SLURM_CONF before it calls srun.
mkdir "$cluster_directory/bin"
printf '#!/bin/sh\nSLURM_CONF=%s exec %s "$@"\n' "$SLURM_CONF" "$(command -v srun)" >"$cluster_directory/bin/srun"
chmod +x "$cluster_directory/bin/srun"
export PATH=$cluster_directory/bin:$PATH

daemons=()
stop() {
    scancel --me 2>/dev/null || true
    kill "${daemons[@]}" 2>/dev/null || true
    wait
    rm -rf "$cluster_directory"
}
trap stop EXIT

mungekey --create --keyfile="$cluster_directory/munge.key"
munged --foreground --force --key-file="$cluster_directory/munge.key" --socket="$cluster_directory/munge.socket" \
    --pid-file="$cluster_directory/munged.pid" --seed-file="$cluster_directory/munged.seed" 2>"$cluster_directory/munged.log" &
daemons+=($!)
for _ in {1..50}; do [[ -S $cluster_directory/munge.socket ]] || sleep 0.1; done
slurmctld -D >"$cluster_directory/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D -N node >"$cluster_directory/slurmd.log" 2>&1 &
daemons+=($!)

for _ in {1..30}; do
    if [[ $(timeout 5 sinfo --noheader --format=%T 2>/dev/null) == idle ]]; then
        REDOMAIN_CLUSTER=1 "$@"
        exit
    fi
    sleep 1
done
echo "The cluster did not start:" >&2
tail -n 20 "$cluster_directory"/*.log >&2
exit 1
