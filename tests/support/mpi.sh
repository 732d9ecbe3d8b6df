# shellcheck shell=sh
# Sourced before mpirun: any user may run any number of ranks, and they talk through memory alone.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
# Otherwise a job that fails takes two seconds more to end.
export OMPI_MCA_odls_base_sigkill_timeout=0
