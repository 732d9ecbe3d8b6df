#!/usr/bin/env bash
# usage: launch.sh NAME PREFIX CASES
# Runs check_NAME, on the tree that is installed in PREFIX and the program CASES.
set -euo pipefail
self=$(readlink -f "$0")
here=$(dirname "$self")
prefix=$2
cases=$3
# shellcheck source=tests/support/mpi.sh
source "$here/../support/mpi.sh"
# shellcheck source=tests/require.sh
source "$here/../require.sh"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# guest COMPILER LAUNCHER
guest() {
    "$1" -Wall -Wextra -Werror "$here/guest.c" -o "$scratch/guest" -I"$prefix/include" \
        -L"$prefix/lib" -ldistworker -Wl,-rpath,"$prefix/lib"
    "$2" -n 4 "$scratch/guest" threads
    "$2" -n 1 "$scratch/guest" single
}

check_in_a_program_that_owns_mpi() {
    guest mpicc mpirun
}

# The second rank claims another version in its hello.
check_with_another_version() {
    guest mpicc true
    local version
    version=$(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --modversion distworker)
    mpicc -Wall -Wextra -Werror -shared -fPIC -DVERSION="\"$version+\"" "$here/other_version.c" -o "$scratch/other.so"
    mpirun -n 1 "$scratch/guest" versions : -n 1 env LD_PRELOAD="$scratch/other.so" "$scratch/guest" versions
}

# refused COMMAND...: on every rank that it starts, `init` says how to build the right plug-in.
refused() {
    local output
    output=$("$@" "$scratch/launched" 2>&1)
    [[ $(grep -o 'belongs to another MPI' <<<"$output" | wc -l) == 2 && $output == *'mpicc -shared'* ]] || die "$output"
}

launched() {
    cc -Wall -Wextra -Werror "$here/launched.c" -o "$scratch/launched" -I"$prefix/include" \
        -L"$prefix/lib" -ldistworker -ldl -Wl,-rpath,"$prefix/lib" \
        -Wl,--export-dynamic-symbol=MPI_Init_thread -Wl,--export-dynamic-symbol=MPI_Finalize
}

check_starts_and_finalises_on_one_thread() {
    launched
    [[ $(mpirun -n 2 "$scratch/launched" | grep -o 'finalised by the thread that started it' | wc -l) == 2 ]]
}

# Open MPI's mpirun can hang when it kills a rank that is inside MPI_Finalize.
check_no_rank_finalises_unless_all_do() {
    mpicc -Wall -Wextra -Werror "$here/failing_rank.c" -o "$scratch/failing" -I"$prefix/include" \
        -L"$prefix/lib" -ldistworker -Wl,-rpath,"$prefix/lib"
    local output status=0
    [[ $(mpirun -n 3 "$scratch/failing" 0 | grep -o finalising | wc -l) == 3 ]]
    output=$(mpirun -n 3 "$scratch/failing" 7) || status=$?
    [[ $status == 7 && $output != *finalising* ]] || die "status $status: $output"
}

check_under_another_launcher() {
    require mpicc.mpich:libmpich-dev mpiexec.mpich:mpich mpicc.openmpi:libopenmpi-dev mpirun.openmpi:openmpi-bin
    launched
    local name
    for name in mpich openmpi; do
        "mpicc.$name" -shared -fPIC "$prefix/share/distworker/mpi/transport.c" -o "$scratch/$name.so"
    done
    export UCX_TLS=self,sm
    DISTWORKER_MPI_PLUGIN=$scratch/openmpi.so refused mpiexec.mpich -n 2
    DISTWORKER_MPI_PLUGIN=$scratch/openmpi.so refused mpiexec.mpich -pmi-port -n 2
    DISTWORKER_MPI_PLUGIN=$scratch/mpich.so refused mpirun.openmpi -n 2
    [[ $(DISTWORKER_MPI_PLUGIN=$scratch/mpich.so mpiexec.mpich -pmi-port -n 2 "$scratch/launched") == *"2 hosts"* ]]
}

check_on_mpich() {
    require mpicc.mpich:libmpich-dev mpiexec.mpich:mpich
    export DISTWORKER_MPI_PLUGIN=$scratch/plugin.so MPIEXEC=mpiexec.mpich UCX_TLS=self,sm
    mpicc.mpich -Wall -Wextra -Werror -shared -fPIC -O2 "$prefix/share/distworker/mpi/transport.c" -o "$DISTWORKER_MPI_PLUGIN"
    guest mpicc.mpich mpiexec.mpich
    for name in $("$cases" | grep -E '^(serial.level_.*ranks|data\.|start.ranks|.*\.ranks)' | grep -v 2_gib); do
        echo "$name"
        "$cases" "$name"
    done
}

check_over_tcp_between_namespaces() {
    if ! unshare --net --mount --uts true; then
        echo "SKIPPED: this user may not make network namespaces"
        exit 77
    fi
    require ip:iproute2
    unshare --net --mount "$BASH" "$self" inside "$prefix" "$cases"
}

# Three hosts, each with a name and a network of its own, on a bridge that leads nowhere else.
check_inside() {
    local n name
    mount -t tmpfs none /run
    ip link set lo up
    ip link add switch type bridge
    ip address add 192.0.2.100/24 dev switch
    ip link set switch up
    for n in 1 2 3; do
        ip netns add "192.0.2.$n"
        ip link add "port$n" master switch up type veth peer name eth0 netns "192.0.2.$n"
        ip -n "192.0.2.$n" -batch - <<<"link set lo up"$'\n'"address add 192.0.2.$n/24 dev eth0"$'\n'"link set eth0 up"
    done
    # It takes the place of ssh.
    cat >"$scratch/enter" <<'END'
#!/bin/sh
address=$1 && shift
exec ip netns exec "$address" unshare --uts sh -c "hostname node${address##*.}; $*"
END
    chmod +x "$scratch/enter"
    export OMPI_MCA_plm_rsh_agent=$scratch/enter OMPI_MCA_plm_rsh_no_tree_spawn=1 \
        MPIEXEC="mpirun.openmpi --mca btl self,tcp --host 192.0.2.1,192.0.2.2,192.0.2.3"
    for name in serial.level_4_on_three_ranks data.only_what_is_missing_moves_and_not_through_rank_0; do
        "$cases" "$name"
    done
    # The second case sends 1 MiB to the third host.
    (($(ip netns exec 192.0.2.3 cat /sys/class/net/eth0/statistics/rx_bytes) > 1 << 20)) || die "nothing crossed the bridge"
}

"check_$1"
