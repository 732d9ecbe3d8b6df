from pathlib import Path

from task_interface import ArgDirection as D

HERE = Path(__file__).parent

ORCHESTRATION = {
    "source": str(HERE / "orchestration.cpp"),
    "function_name": "build_matmul",
    "signature": [D.IN, D.IN, D.OUT, D.SCALAR],
}
KERNELS = [{"func_id": 0, "source": str(HERE / "tile_product.cpp"), "core_type": "aic"}]
RUNTIME_CONFIG = {"block_dim": 3}
