from pathlib import Path

from task_interface import ArgDirection as D

HERE = Path(__file__).parent

ORCHESTRATION = {
    "source": str(HERE / "orchestration.cpp"),
    "function_name": "build_attention",
    "signature": [D.IN, D.IN, D.IN, D.OUT, D.SCALAR, D.SCALAR],
}
KERNELS = [
    {"func_id": 0, "name": "product", "source": str(HERE / "product.cpp"), "core_type": "aic"},
    {"func_id": 1, "name": "softmax", "source": str(HERE / "softmax.cpp"), "core_type": "aiv"},
]
RUNTIME_CONFIG = {"block_dim": 3}
