#!/usr/bin/env bash
# Run a command on two hosts, alpha and beta, with one rank each. The hosts are network namespaces of
# this machine, joined by one link and by nothing else. Needs root and iproute2.
#
#   scripts/two_hosts.sh mpitrain train config.yaml
#   scripts/two_hosts.sh --cut-when run/checkpoints/20 mpitrain train config.yaml parallel.timeout=20
#
# --cut-when PATH  drop every packet between the hosts once PATH exists
# RATE             slow the link to this in each direction, as tc writes it: 500mbit (default: no limit)
# MPIRUN           the launcher, MPICH's or Open MPI's (default: mpirun)
set -euo pipefail

cut_when=
if [[ ${1:-} == --cut-when ]]; then
    cut_when=${2:?--cut-when needs a path}
    shift 2
fi
if (($# == 0)); then
    echo "usage: $0 [--cut-when PATH] COMMAND..." >&2
    exit 2
fi

name=mpitrain-$$
scratch=$(mktemp -d)
cutter=

clean_up() {
    [[ -z $cutter ]] || kill "$cutter" 2>/dev/null || true
    for host in alpha beta; do
        ip netns pids "$name-$host" 2>/dev/null | xargs -r kill -KILL 2>/dev/null || true
        ip netns delete "$name-$host" 2>/dev/null || true
    done
    rm -rf "$scratch"
}
trap clean_up EXIT

ip netns add "$name-alpha"
ip netns add "$name-beta"
ip -n "$name-alpha" link add wire type veth peer name wire netns "$name-beta"
printf '127.0.0.1 localhost\n10.99.0.1 alpha\n10.99.0.2 beta\n' >"$scratch/hosts"
while read -r address host; do
    ip -n "$name-$host" address add "$address/24" dev wire
    ip -n "$name-$host" link set wire up
    ip -n "$name-$host" link set lo up
    [[ -z ${RATE:-} ]] || tc -n "$name-$host" qdisc add dev wire root tbf rate "$RATE" burst 256kb latency 100ms
done < <(tail -n 2 "$scratch/hosts")
for host in alpha beta; do
    until [[ $(ip -n "$name-$host" link show wire) == *"state UP"* ]]; do sleep 0.1; done
done

# Stands in for ssh. Each host has its own name and shared memory, so that MPI must use the link.
cat >"$scratch/login" <<END
#!/usr/bin/env bash
while [[ \$1 == -* ]]; do shift; done
host=\$1
shift
exec ip netns exec "$name-\$host" unshare --uts --ipc bash -ec '
    echo "\$0" >/proc/sys/kernel/hostname
    mount --bind "$scratch/hosts" /etc/hosts
    mount -t tmpfs tmpfs /dev/shm
    eval "\$1"' "\$host" "\$*"
END
chmod +x "$scratch/login"

mpirun=${MPIRUN:-mpirun}
if "$mpirun" --version 2>&1 | grep -q 'Open'; then
    launch=("$mpirun" --allow-run-as-root --bind-to none --host alpha,beta --mca plm_rsh_agent "$scratch/login"
        --mca pml ob1 --mca btl self,tcp -x MPI4PY_LIBMPI=libmpi.so.40)
else
    # The namespaces share a kernel, which UCX and libfabric take as a reason to use shared memory.
    launch=("$mpirun" -launcher ssh -launcher-exec "$scratch/login" -hosts alpha,beta
        -genv UCX_TLS tcp,self -genv UCX_NET_DEVICES wire -genv FI_PROVIDER tcp)
fi

if [[ -n $cut_when ]]; then
    (
        until [[ -e $cut_when ]]; do sleep 0.1; done
        ip -n "$name-beta" link set wire down
        date +%s >"$scratch/cut"
        echo "The link is cut." >&2
    ) &
    cutter=$!
fi
status=0
"$scratch/login" alpha "exec $(printf '%q ' "${launch[@]}" -n 2 "$@")" || status=$?
[[ ! -s $scratch/cut ]] || echo "The job ended $(($(date +%s) - $(<"$scratch/cut"))) s after the cut." >&2

# The launcher cannot reach beta once the link is cut, so the rank there must end by itself.
ranks_left() {
    for pid in $(ip netns pids "$name-alpha") $(ip netns pids "$name-beta"); do
        grep -vsE '^(bash|hydra_|orted|prted)' "/proc/$pid/comm" || true
    done
}
deadline=$((SECONDS + 10))
while [[ -n $(ranks_left) ]] && ((SECONDS < deadline)); do sleep 0.2; done
[[ -z $(ranks_left) ]] || echo "Still running ten seconds later:" $(ranks_left) >&2
exit "$status"
