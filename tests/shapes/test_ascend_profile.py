import sqlite3
from contextlib import closing

import pytest

from ascmm import InputError, read_shapes
from ascmm.shapes import write_shapes
from ascmm.shapes.reading import Workload

TENSORS = "Input Shapes,Input Data Types,Input Formats,Output Shapes,Output Data Types,Output Formats"
HEADER = f"Name,Type,Duration(us),{TENSORS}\n"
NZ = "ND;FRACTAL_NZ;ND;ND;ND"


def row(op, inputs, output, dtypes="FLOAT16;FLOAT16;FLOAT16", formats="ND;ND;ND", out_dtype="FLOAT16"):
    return f'aclnnMm_{op},{op},1.5\t,"""{inputs}""",{dtypes},{formats},"""{output}""",{out_dtype},ND\n'


def quantised(inputs, output, extra_dtypes):
    return row("QuantBatchMatmulV3", inputs, output, f"INT8;INT8;{extra_dtypes}", NZ)


PLAIN = row("MatMulV2", "8,64;96,64", "8,96")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (PLAIN, "8x96x64 fp16 nk"),
        (row("MatMulV3", "8,64;64,96", "8,96"), "8x96x64 fp16 kn"),
        (row("MatMul", "64,8;64,96", "8,96"), "8x96x64 fp16 kn x_layout=km"),
        (row("MatMulV2", "8,64;64,64", "8,64"), "8x64x64 fp16 nk"),
        (row("MatMulV2", "8,64;96,64;96", "8,96"), "8x96x64 fp16 nk bias"),
        (
            row("MatMulV2", "8,64;96,64;", "8,96", "DT_BF16;DT_BF16;DT_UNDEFINED", out_dtype="FLOAT"),
            "8x96x64 bf16>fp32 nk",
        ),
        (row("MatMul", "8,64;6,4,16,16", "8,96", formats=NZ), "8x96x64 fp16 kn_nz"),
        (row("MatMul", "8,60;4,6,16,16", "8,90", formats=NZ), "8x90x60 fp16 nz"),
        (quantised("8,64;2,6,16,32;96", "8,96", "UINT64"), "8x96x64 int8>fp16 nz"),
        (quantised("8,64;2,4,16,32;64", "8,64", "UINT64"), "8x64x64 int8>fp16 kn_nz"),
        (quantised("2,4,64;3,4,16,32;96;;96", "2,4,96", "UINT64;FLOAT;INT32"), "8x96x64 int8>fp16 kn_nz bias"),
        (quantised("96,64;3,4,16,32;96", "96,96", "FLOAT"), "96x96x64 int8>fp16 kn_nz"),
        (quantised("96,64;3,4,16,32;96;96", "96,96", "FLOAT;FLOAT"), "96x96x64 int8>fp16 kn_nz token_scale"),
        (quantised("96,64;3,4,16,32;96;96;96", "96,96", "FLOAT;" * 3), "96x96x64 int8>fp16 kn_nz bias token_scale"),
        (
            row("QuantBatchMatmulV3", "8,64;64,12;96;8", "8,96", "INT8;INT32;FLOAT;FLOAT", "ND;ND;ND;ND"),
            "8x96x64 int8>fp16 kn weight_dtype=int4 token_scale",
        ),
        (
            row("WeightQuantBatchMatmulV2", "8,64;64,96;96", "8,96", "HALF;INT8;HALF"),
            "8x96x64 fp16 kn weight_dtype=int8",
        ),
        (row("MatMulV2_ND_ND_FP16_FP16_true_false_all", "8,8;8,8", "8,8"), "8x8x8 fp16 kn x_layout=km"),
        (row("BatchMatMulV2", "2,3,8,64;2,3,64,96", "2,3,8,96"), "8x96x64 fp16 kn batch=6"),
        (row("BatchMatMulV2", "2,8,64;96,64", "2,8,96"), "16x96x64 fp16 nk"),
        (row("TransposeBatchMatMul", "2,8,64;2,64,96", "8,2,96"), "8x96x64 fp16 kn batch=2"),
        (row("GroupedMatmul", "8,64;4,64,96", "8,96"), "8x96x64 fp16 kn groups=4"),
        (row("GroupedMatmul", "8,64;4,64,4;4", "8,4", "HALF;HALF;INT64"), "8x4x64 fp16 kn groups=4"),
        (quantised("2,4,64;3,4,16,32;96;2,4", "2,4,96", "FLOAT;FLOAT"), "8x96x64 int8>fp16 kn_nz token_scale"),
        (
            row("GroupedMatmul", "8,64;4,3,4,16,32;;4,96;4;8", "8,96", "INT8;INT8;INT32;FLOAT;INT64;FLOAT", NZ + ";ND"),
            "8x96x64 int8>fp16 kn_nz token_scale groups=4",
        ),
        *(
            (
                row(f"GroupedMatmulSwigluQuant{version}", inputs, "8,48;8", dtypes, formats, "INT8"),
                "8x96x64 int8 kn_nz token_scale groups=4 epilogue=swiglu_quant",
            )
            for version, inputs, dtypes, formats in [
                ("", "8,64;4,3,4,16,32;4,96;8;4", "INT8;INT8;FLOAT;FLOAT;INT64", NZ),
                ("V2", "8,64;8;4;4,3,4,16,32;4,96", "INT8;FLOAT;INT64;INT8;FLOAT", "ND;ND;ND;FRACTAL_NZ;ND"),
            ]
        ),
    ],
)
def test_each_call_is_worked_out_from_its_tensors_and_counted(listed, text, problem):
    assert listed(HEADER + text + row("Add", "8,64;8,64", "8,64") + text) == {problem: 2}


@pytest.mark.parametrize(
    "op",
    [
        *("MatMulCommon", "matmul_v3", "BatchMatMulNd", "aclnnMm_MatMulCommon_MatMulV2", "aclnnMatmul_MatMulCommon"),
        *("MatMulV2_ND_ND_FP16_FP16_false_true_all", "MatMulV3_aligned_fp16"),
    ],
)
def test_an_operators_type_has_many_spellings(listed, op):
    assert listed(HEADER + row(op, "8,64;96,64", "8,96")) == {"8x96x64 fp16 nk": 1}


def test_a_header_may_be_typed_with_wide_characters(read):
    with pytest.raises(InputError, match="Profile again"):
        read("Name,Type,Duration\N{FULLWIDTH LEFT PARENTHESIS}us\N{FULLWIDTH RIGHT PARENTHESIS}\nmm,MatMul,1\n")


def test_op_summary_spells_its_header_differently(listed):
    assert listed(f"Op Name,OP Type,Task Duration(us),{TENSORS}\n{PLAIN}") == listed(HEADER + PLAIN)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (row("BatchMatMulV2", "8,64;2,64,96", "2,8,96"), "batched, with an operand that is broadcast"),
        (row("GroupedMatmul", "64,8;8,96", "4,64,96"), "grouped, but not"),
        (row("MatmulAllReduce", "8,64;64,96", "8,96"), "a custom or fused kernel"),
        (row("DispatchFFNCombine", "8,64;64,96", "8,96"), "a custom or fused kernel"),
        (row("my_matmul_kernel", "8,64;64,96", "8,96"), "a custom or fused kernel"),
        (row("MatMulV2", "8,640;96,64", "8,96"), "inconsistent"),
        (row("MatMulV2", "-1,64;96,64", "-1,96"), "a size is zero, or was not recorded"),
        (row("MatMulV2", "N/A", "N/A"), "no shapes were recorded"),
        ("mm,MatMulV2,1.5\n", "the row is cut short"),
    ],
)
def test_other_matmuls_are_skipped_and_counted_by_reason(listed, caplog, text, reason):
    assert listed(HEADER + PLAIN + text * 3) == {"8x96x64 fp16 nk": 1}
    [message] = caplog.messages
    assert f"skipped 3 rows (the first on line 3): {reason}" in message


@pytest.mark.parametrize(
    "text", ["Name,Type,Duration(us)\nmm,MatMulV2,1.5\n", HEADER + "mm,N/A,1.5" + ",N/A" * 6 + "\n"]
)
def test_level_0_says_how_to_profile_again(read, text):
    with pytest.raises(InputError, match=r"Profile again .*ProfilerLevel\.Level1"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Name,Input Shapes,Call Stack,Host Self Duration(us)\naten::mm,,,1\n", "operator_details.*kernel_details.csv"),
        ("OP Type,Core Type,Count,Total Time(us)\nMatMul,AI_CORE,1,2\n", "statistics.*kernel_details.csv"),
        ('[{"ph": "X", "name": "MatMul", "dur": 1}]', "timeline.*kernel_details.csv"),
        ("hipblaslt-bench --api_method c -m 4 -n 8 -k 2 --transA T --transB N\n", "hipBLASLt"),
        ("./rocblas-bench -f gemm -m 4 -n 8 -k 2\n", "rocBLAS"),
    ],
)
def test_a_format_that_is_not_read_is_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def write_table(path, times_us):
    calls = [row(op, "8,64;96,64", "8,96").replace("1.5", str(us)) for op, us in times_us]
    path.write_text(HEADER + "".join(calls))


def write_database(path, times_us):
    columns = "inputShapes, inputDataTypes, inputFormats, outputShapes, outputDataTypes, outputFormats"
    texts = ['"8,64;96,64"', "FLOAT16;FLOAT16", "ND;ND", '"8,96"', "FLOAT16", "ND", *(op for op, _ in times_us)]
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE STRING_IDS (id INTEGER PRIMARY KEY, value TEXT)")
        database.execute(f"CREATE TABLE COMPUTE_TASK_INFO (globalTaskId, opType, {columns})")
        database.execute("CREATE TABLE TASK (globalTaskId, startNs, endNs)")
        database.executemany("INSERT INTO STRING_IDS VALUES (?, ?)", enumerate(texts))
        for task, (_, us) in enumerate(times_us):
            database.execute("INSERT INTO COMPUTE_TASK_INFO VALUES (?, ?, 0, 1, 2, 3, 4, 5)", (task, 6 + task))
            database.execute("INSERT INTO TASK VALUES (?, 7000, ?)", (task, 7000 + 1000 * us))


@pytest.mark.parametrize("given", ["the file", "its folder"])
@pytest.mark.parametrize(
    ("name", "write"), [("kernel_details.csv", write_table), ("ascend_pytorch_profiler_0.db", write_database)]
)
def test_a_profile_keeps_each_matmuls_median_and_its_total(tmp_path, name, write, given):
    (folder := tmp_path / "run #1_ascend_pt/ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
    write(folder / name, [("MatMulV2", 90), ("MatMulV2", 4), ("Add", 23), ("MatMulV3", 3)])
    workload = Workload()
    workload.read(folder / name if given == "the file" else tmp_path)
    [shape] = workload.finish()
    assert (str(shape.problem), shape.count) == ("8x96x64 fp16 nk", 3)
    origins = {shape.origin, *(each.shape.origin for each in workload.listings())}
    assert {(each.profiled_us, each.profiled_sum_us, each.profile_total_us) for each in origins} == {(4, 97, 120)}
    assert [path.name for path in folder.iterdir()] == [name]


def test_the_list_of_one_profile_keeps_its_times(tmp_path):
    write_table(profile := tmp_path / "kernel_details.csv", [("MatMulV2", 9), ("MatMulV2", 4), ("Add", 23)])
    for files, times_us in ([profile], (6.5, 13, 36)), ([profile, profile], (None, None, None)):
        with (tmp_path / "list.csv").open("w") as stream:
            write_shapes(read_shapes(files), stream)
        [origin] = [shape.origin for shape in read_shapes(tmp_path / "list.csv")]
        assert (origin.profiled_us, origin.profiled_sum_us, origin.profile_total_us) == times_us


def test_a_profile_with_no_matmul_says_so(read):
    with pytest.raises(InputError, match="this profile holds no matmul"):
        read(HEADER + row("Add", "8;8", "8"))


def test_a_folder_with_both_forms_counts_each_call_once(tmp_path):
    write_table(tmp_path / "kernel_details.csv", [("MatMulV2", 1)])
    write_database(tmp_path / "ascend_pytorch_profiler_0.db", [("MatMulV2", 1)])
    assert [shape.count for shape in read_shapes(tmp_path)] == [1]


def test_another_database_is_named_as_one(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE winners (id)")
    with pytest.raises(InputError, match=r"other\.db: this database is no whole Ascend profile"):
        read_shapes(tmp_path / "other.db")
