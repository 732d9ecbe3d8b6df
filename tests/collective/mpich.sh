#!/usr/bin/env bash
# usage: mpich.sh PREFIX CASES
# Runs the cases on several hosts of the program CASES under MPICH, with the plug-in's source in PREFIX.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
# shellcheck source=tests/require.sh
source "$here/../require.sh"
require mpicc.mpich:libmpich-dev mpiexec.mpich:mpich
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export DISTWORKER_MPI_PLUGIN=$scratch/plugin.so MPIEXEC=mpiexec.mpich UCX_TLS=self,sm
mpicc.mpich -shared -fPIC -O2 "$1/share/distworker/mpi/transport.c" -o "$DISTWORKER_MPI_PLUGIN"
for name in $("$2" | grep '^hosts\.' | grep -v more_layouts); do
    echo "$name"
    "$2" "$name"
done
