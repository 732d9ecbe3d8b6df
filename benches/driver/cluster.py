"""The section on two MPI ranks, with the programs of benches/cluster."""

from .measure import Command, Race, Runner
from .report import Section, Target, table

# A rank has one CPU, and the two talk through shared memory.
MPIRUN = (
    *("mpirun.openmpi", "--allow-run-as-root", "-n", "2", "--use-hwthread-cpus"),
    *("--map-by", "hwthread", "--bind-to", "hwthread"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,vader"),
)
STARPU = ("STARPU_SILENT=1", "STARPU_NCPU=1", "STARPU_NOPENCL=0", "STARPU_WORKERS_NOBIND=1")


def ranks(runner: Runner) -> Section:
    plugin = f"DISTWORKER_MPI_PLUGIN={runner.programs / 'libmpi_transport.so'}"
    entries = {
        "distworker": [Command("cluster_distworker", ("hops",), (plugin,), MPIRUN)],
        "StarPU-MPI": [
            Command(
                "cluster_starpu",
                ("hops",),
                (*STARPU, f"STARPU_SCHED={scheduler}"),
                (*MPIRUN, "--mca", "mpi_yield_when_idle", yields),
            )
            for scheduler in ("eager", "lws")
            for yields in "01"
        ],
    }
    (found,) = runner.interleave_all([Race(entries, ["StarPU-MPI"], hopeless=2)], 3)
    ours, theirs = (result.ns / 1000 for result in found.values())
    title = "a chain that changes MPI rank at each task"
    return Section(
        table(["µs a task", *entries, "ratio"], [[title, ours, theirs, ours / theirs]]),
        [Target(title, "ours ÷ StarPU-MPI's", ours / theirs, at_most=0.5)],
    )
