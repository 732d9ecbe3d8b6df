# shellcheck shell=bash
# Source this in bash to build and run programs for Ascend with distworker's CPU device.

ASCEND_HOME_PATH=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export ASCEND_HOME_PATH=${ASCEND_HOME_PATH%/bin}
export ASCEND_TOOLKIT_HOME=$ASCEND_HOME_PATH
export LD_LIBRARY_PATH=$ASCEND_HOME_PATH/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export SOC_VERSION=${SOC_VERSION:-${DISTWORKER_CPU_SOC:-Ascend910B1}}
