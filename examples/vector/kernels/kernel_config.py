from pathlib import Path

from task_interface import ArgDirection as D

HERE = Path(__file__).parent

ORCHESTRATION = {
    "source": str(HERE / "orchestration.cpp"),
    "function_name": "build_graph",
    "signature": [D.IN, D.IN, D.OUT],
}
KERNELS = [
    {"func_id": 0, "name": "add", "source": str(HERE / "add.cpp"), "core_type": "aiv"},
    {"func_id": 1, "name": "multiply", "source": str(HERE / "multiply.cpp"), "core_type": "aiv"},
]
RUNTIME_CONFIG = {"runtime": "host_build_graph", "block_dim": 3}
