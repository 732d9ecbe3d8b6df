"""The conventions of the two files, the verdicts on outputs, and kernels that misbehave."""

import os
import re
import sys

import pytest
from distworker import golden
from golden_fixtures import command, plain_machine, project  # noqa: F401

# ruff: noqa: F811 - the fixtures


def test_the_choice_of_cases(project):
    cases = "ALL_CASES = {'a': {}, 'b': {}, 'c': {}}; DEFAULT_CASE = 'b'"
    for options, names in [({}, "b"), ({"case": "c"}, "c"), ({"all_cases": True}, "abc")]:
        assert [it.name for it in project.run(cases, **options)] == list(names)
    assert golden.case_names(project.golden) == list("abc")
    assert [it.name for it in project.run()] == ["Default"]
    assert project.fail(cases, case="d").why.endswith("case 'd' is unknown; the cases are a, b, c")
    assert "task_interface" not in sys.modules


def test_a_dict_gives_sizes_as_scalars_and_out_marks_an_output(project):
    project.run("""
        del __outputs__
        TENSOR_ORDER = ["first", "out_sizes"]
        def generate_inputs(params):
            assert params == {"name": "Default"}
            return {"out_sizes": np.zeros(3, "uint64"), "first": np.ones((2, 5), "int16"), "own": np.ones(1)}
        def compute_golden(tensors, params):
            assert all(type(it) is np.ndarray for it in tensors.values()) and "torch" not in sys.modules
            tensors["out_sizes"][:] = 20, 24, 10 * tensors["own"][0]
    """)


def test_scalars_go_as_their_bits(project):
    project.run("""
        RTOL = ATOL = 0
        def generate_inputs(params):
            scalars = ctypes.c_float(1), ctypes.c_double(1), ctypes.c_int32(-1), ctypes.c_bool(True)
            return [("total", np.zeros(4, "uint64")), *zip("abcd", scalars)]
        def compute_golden(tensors, params):
            assert list(tensors) == ["total"]
            tensors["total"][:] = 0x3F800000, 0x3FF << 52, 2**64 - 1, 1
    """)


@pytest.mark.parametrize(
    "given",
    [
        "given.reshape(5, 6).T",
        "given.astype('>f4')",
        "np.broadcast_to(given, (2, 30))",
        "given[:0]",
    ],
)
def test_any_array_is_made_contiguous(project, given):
    project.run(f"given = {given}")


def test_an_output_may_be_assigned_in_place_of_being_filled(project):
    project.run("def compute_golden(tensors, params): tensors['total'] = np.arange(1.0, 31)")


def test_each_round_restores_the_outputs_and_not_the_inputs(project):
    lines = """
        def generate_inputs(params):
            both = np.array([5, 0], "int32")
            return [("first", both[:1] if params["name"] == "alias" else both.copy()), ("total", both), ("order", INCREMENT)]
        ALL_CASES = {"alias": {}, "apart": {}}
        wanted = [6, 0]
    """
    alias, apart = project.fail(lines, "RUNTIME_CONFIG = {'rounds': 4}", all_cases=True).results
    assert (alias.failure, len(alias.seconds)) == (None, 4) and "never written" in apart.failure
    assert len(project.run(config="RUNTIME_CONFIG = {'rounds': 4}", rounds=2)[0].seconds) == 2


def test_only_the_chip_has_the_runtime_environment(project):
    text = os.fsencode(project.kernels / "data") + b" warn"
    lines = f"""
        import os
        given, wanted = np.zeros({len(text) + 1}, "uint8"), list({text!r} + bytes(1))
        ALL_CASES = {{"crash": {{"order": CRASH}}, "after it": {{"order": ENVIRONMENT}}}}
        original = compute_golden
        def compute_golden(*arguments):
            assert "DATA_DIR" not in os.environ
            original(*arguments)
    """
    results = project.fail(lines, "RUNTIME_ENV = {'DATA_DIR': 'data'}", all_cases=True).results
    assert results[1].failure is None and "PTO_LOG_LEVEL" not in os.environ


def test_skip_golden(project):
    project.run("del compute_golden; ALL_CASES = {'x': {'order': HALF}}", skip_golden=True)


def test_cases_are_spread_over_the_devices(project):
    # The first case holds its device for as long as the others take.
    lines = "ALL_CASES = {0: {'order': LOOP}, 1: {}, 2: {}}"
    results = project.fail(lines, all_cases=True, device_ids=[4, 6], timeout=1).results
    assert [it.device_id for it in results[:2]] == [4, 6] and not (
        results[1].failure or results[2].failure
    )
    assert re.match(
        r"timed out after 1000 ms .* kernel 'obey' \(func_id 3, .*kernel.cpp\)", results[0].failure
    )


def test_a_misbehaving_kernel_fails_only_its_case(project):
    causes = {
        "CRASH": "SIGSEGV.* in kernel 'obey'",
        "OVERRUN": "wrote past the end .* 120 bytes, the size of 'given' and 'total'",
        "OVERRUN_FAR": "kernel 'obey'.* a write past the end",
        "OVERRUN_HOST": "a write past the end of tensor 'total'",
        "REFUSE": r"orchestration \(.*orchestration.cpp\) returned 7",
        "NOTHING": "30 of 30 elements differ; it was never written: [^;]*$",
        "FORGET": "never written, or not copied back",
        "HALF": "15 of 30 elements differ; 15 of them seem never written",
    }
    lines = f"ALL_CASES = {{name: {{'order': globals()[name]}} for name in {[*causes, 'COPY']}}}"
    failure = project.fail(lines, all_cases=True)
    assert failure.why.startswith("8 of 9 cases failed (CRASH, OVERRUN,")
    for result in failure.results[:-1]:
        assert re.search(causes[result.name], result.failure), result
    assert failure.results[-1].failure is None


def test_a_mismatch_is_described(project):
    failure = project.fail("wanted = given.copy(); wanted[2:9] += 1; wanted[17] = -2")
    assert str(failure).splitlines() == [
        (
            "case Default: output 'total' does not match: 8 of 30 elements differ; "
            "the worst error is 20, at total[17]"
        ),
        "  total: float32, shape (30,), RTOL 1e-05, ATOL 1e-05",
        *(f"  total[{i}]: got {i + 1}.0, expected {i + 2}.0" for i in range(2, 7)),
        "  total[17]: got 18.0, expected -2.0",
    ]


def test_a_large_output_is_compared_to_its_end(project):
    lines = "given = np.ones((3, 1 << 18), 'int8'); wanted = given.copy(); wanted[0, 5], wanted[2, -1] = 2, 9"
    assert (
        "2 of 786432 elements differ; the worst error is 8, at total[2, 262143]"
        in project.fail(lines).why
    )


BFLOAT16 = "__import__('ml_dtypes').bfloat16"
VERDICTS = [
    ("'float32'", "[np.inf, -np.inf, -0.0]", "[np.inf, -np.inf, 0]", (0, 0), None),
    ("'float32'", "[1, np.inf]", "[np.inf, -np.inf]", (1, 1), "2 of 2"),
    ("'float32'", "[np.nan, 1]", "[1, 1]", (1, 1), "holds NaN in 1"),
    ("'float32'", "[np.nan, 1]", "[np.nan, 1]", (1, 1), "the golden has NaN in 1"),
    ("'float32'", "[12.5]", "[10]", (0.125, 1.25), None),
    ("'float32'", "[10]", "[8]", (0.24, 0), "1 of 1"),
    ("'float32'", "3", "4", (0, 0), "at total\n"),
    ("'float16'", "[60000]", "[-60000]", (1.5, 0), "error is 120000,"),
    ("'float16'", "[2**-24]", "[0]", (0, 2**-25), "1 of 1"),
    (BFLOAT16, "[1.0078125, 3e38]", "[1, 3e38]", (0.008, 0), None),
    (BFLOAT16, "[1.0078125]", "[1]", (0.007, 0), "got 1.0078125, expected 1.0"),
    ("'int64'", "[2**62 + 1]", "[2**62]", (0, 0), f"got {2**62 + 1}, expected {2**62}"),
    ("'int64'", "[2**63 - 1]", "[-(2**63)]", (0, 1), f"error is {2**64 - 1},"),
    ("'uint64'", "[2**64 - 3, 1]", "[2**64 - 2, 2]", (0, 1), None),
    ("'uint64'", "[2**64 - 4]", "[2**64 - 2]", (0, 1), "error is 2,"),
    ("'int8'", "[127]", "[-128]", (0, 1), "error is 255,"),
]


@pytest.mark.parametrize(("dtype", "got", "want", "tolerances", "words"), VERDICTS)
def test_each_type_compares_correctly(project, dtype, got, want, tolerances, words):
    lines = f"""
        given, wanted = np.array({got}, {dtype}), np.array({want}, {dtype})
        RTOL, ATOL = {tolerances}
        def generate_inputs(params):
            return [("given", given), ("total", np.full_like(given, 77))]
    """
    assert project.run(lines) if words is None else words in str(project.fail(lines))


def gives(arguments):
    return f"def generate_inputs(params): return {arguments}"


GOLDEN_MISTAKES = [
    ("del generate_inputs", ": the function generate_inputs(params) is missing"),
    ("del compute_golden", ": the function compute_golden(tensors, params) is missing"),
    ("def broken(:", ":12: importing it raised SyntaxError"),
    ("#\0", "save it as UTF-8"),
    ("import absent", ":12: importing it raised ModuleNotFoundError: No module named 'absent'"),
    ("sys.exit(0)", ":12: importing it raised SystemExit: 0"),
    (gives("params['size']"), ":12: generate_inputs raised KeyError: 'size'"),
    ("wanted = 'two\\nlines'", ":11: compute_golden raised ValueError"),
    ("def compute_golden(t, p): t['total'] = [1]", "assigned to 'total' raised ValueError"),
    ("ALL_CASES = {'a': {}, 'b': {}}", "DEFAULT_CASE 'Default' is unknown; the cases are a, b"),
    ("ALL_CASES = ['a']", "ALL_CASES must be a dict"),
    ("ALL_CASES = {}", "ALL_CASES must be a dict"),
    ("rtol = 1e-3", "rtol is no setting; did you mean RTOL?"),
    ("ATOL = 0; atol = 1; Rtol = atol", "Rtol is no setting; did you mean RTOL?"),
    ("A_TOL = 1", "did you mean ATOL?"),
    ("RTLO = 1", "did you mean RTOL?"),
    ("ALL_CASE = {'a': {}}", "did you mean ALL_CASES?"),
    ("del __outputs__; __output__ = ['total']", "did you mean __outputs__?"),
    ("computeGolden = compute_golden; del compute_golden", "did you mean compute_golden?"),
    ("def compute_golden(t, p): return given + 1", "compute_golden returns its result"),
    ("def compute_golden(t, p): return t['given'].copy()", "as in tensors['total'][:] = ..."),
    ("def compute_golden(t, p): return {'total': t['given']}", "returns its result"),
    ("def compute_golden(t, p): yield given", "returns its result"),
    ("def compute_golden(t, p): t['totl'] = given", "assigns to 'totl'; did you mean 'total'?"),
    ("RTOL = '1e-3'", "RTOL is '1e-3'"),
    ("ATOL = float('nan')", "ATOL is nan"),
    ("__outputs__ = ['totl']", "__outputs__ has 'totl'; the tensors are given, total"),
    ("del __outputs__", "no output: set __outputs__"),
    ("TENSOR_ORDER = ['x']\n" + gives("{'total': given}"), "TENSOR_ORDER has 'x'"),
    (gives("None"), "gives a NoneType"),
    (gives("[given]"), "item 0 from generate_inputs is no (name, value) pair"),
    (gives("[('total', given)] * 2"), "the name 'total' twice"),
    (gives("[('total', given), ('n', 3)]"), "'n' has the unsupported type int"),
    (gives("[('total', given), ('n', ctypes.c_char_p(b''))]"), "unsupported type c_char_p"),
    (gives("[('n', COPY), ('total', given)]"), "tensor 'total' follows a scalar"),
    (gives("[(f'out_{i}', given) for i in range(17)]"), "too many tensors: 17; the limit is 16"),
    (gives("[(f'n{i}', COPY) for i in range(129)]"), "too many scalars: 129; the limit is 128"),
    ("given = np.ones((1,) * 6, 'int8')", "tensor 'given' has 6 dimensions; the limit is 5"),
    ("given = np.ones(3)", "tensor 'given' has the unsupported dtype float64"),
]
CONFIG_MISTAKES = [
    ("del ORCHESTRATION", "ORCHESTRATION is missing"),
    ("del KERNELS", "KERNELS is missing"),
    ("del ORCHESTRATION['function_name']", "ORCHESTRATION has no key 'function_name'"),
    ("ORCHESTRATION['function_name'] = 'f' * 64", "the limit is 63 bytes"),
    ("ORCHESTRATION['signature'] = ['in']", "it must list at most 16 ArgDirections"),
    ("del KERNELS[0]['core_type']", "KERNELS[0] has no key 'core_type'"),
    ("KERNELS *= 2", "KERNELS[1]['func_id'] is 3; that is a duplicate: obey has it too"),
    ("KERNELS[0]['func_id'] = 32", "it must be an integer from 0 to 31"),
    ("KERNELS[0]['core_type'] = 'gpu'", "it must be 'aic' or 'aiv'"),
    ("KERNELS[0]['source'] = 'gone.cpp'", "is 'gone.cpp'; there is no such file"),
    ("KERNELS = ['a.cpp']", "KERNELS[0] is a str, not a dict"),
    ("RUNTIME_CONFIG = {'blockdim': 3}", "unknown key 'blockdim'; did you mean 'block_dim'?"),
    ("RUNTIME_CONFIG = {'round': 3}", "did you mean 'rounds'?"),
    ("RUNTIME_CONFIG = {'rtol': 1}", "set RTOL in the golden file"),
    ("RUNTIME_CONF = {'rounds': 3}", "RUNTIME_CONF is no setting; did you mean RUNTIME_CONFIG?"),
    ("BLOCK_DIM = 3", "BLOCK_DIM has no effect here; set RUNTIME_CONFIG['block_dim']"),
    ("KERNELS[0]['signatures'] = []", "KERNELS[0] has the unknown key 'signatures'; did you mean"),
    ("ORCHESTRATION['Signature'] = []", "did you mean 'signature'?"),
    ("RUNTIME_CONFIG = {'rounds': 0}", "RUNTIME_CONFIG['rounds'] is 0"),
    ("RUNTIME_CONFIG = {'runtime': 'aicpu_build_graph'}", "'aicpu_build_graph' use a2a3sim"),
    ("RUNTIME_ENV = {'A=B': 1}", "the environment cannot hold that"),
]


@pytest.mark.parametrize(("lines", "words"), GOLDEN_MISTAKES)
def test_a_mistake_in_the_golden_file(project, lines, words):
    why = project.fail(lines).why
    assert str(project.golden) in why and words in why


@pytest.mark.parametrize(("lines", "words"), CONFIG_MISTAKES)
def test_a_mistake_in_the_config(project, lines, words):
    why = project.fail(config=lines).why
    assert why.startswith(f"{project.kernels}/kernel_config.py: ") and words in why


def test_names_that_are_the_users_own_are_left_alone(project, caplog):
    lines = "TOL = 3; _rtol = TOL; ATOL = atol = 0; ALL_CASES = {'x': {'rtol': 1}}"
    config = "BLOCK_DIM = 3; RUNTIME_CONFIG = {'block_dim': BLOCK_DIM, 'orch_thread_num': 1}"
    project.run(lines, config)
    assert "'orch_thread_num', which is ignored" in caplog.text
    assert "a case's 'rtol' is only a parameter; set RTOL" in caplog.text


@pytest.mark.parametrize("returned", ["result", "tensors", "tensors['total']", "True"])
@pytest.mark.parametrize("factor", [0, 1])
def test_a_golden_that_fills_its_outputs_may_return_them_too(project, returned, factor):
    project.run(f"""
        given *= {factor}
        def compute_golden(tensors, params):
            tensors["total"][:] = result = given.astype("float64")
            return {returned}
    """)


def test_a_golden_that_fills_nothing_is_pointed_out(project):
    why = project.fail("def compute_golden(tensors, params): total = given").why
    assert why.endswith("compute_golden left it as generate_inputs made it")


def test_a_function_that_the_orchestration_lacks(project):
    why = project.fail(config="ORCHESTRATION['function_name'] = 'other'").why
    assert re.search('orchestration.cpp.* does not export "other"', why)


@pytest.mark.full
@pytest.mark.parametrize("inputs", ["torch.arange(30).bfloat16().reshape(5, 6).T", "given"])
def test_a_file_that_uses_torch_gets_tensors(project, with_torch, inputs):
    project.write(f"""
        import torch
        given = {inputs}
        def compute_golden(tensors, params):
            tensors["total"].copy_(tensors["given"].float() + params["error"])
        ALL_CASES = {{"right": {{"error": 0}}, "wrong": {{"error": 0.5}}}}
    """)
    errors = command(*project.arguments("--all"), status=1).stderr
    assert (
        "case right passed" in errors
        and "30 of 30 elements differ; the worst error is 0.5" in errors
    )
