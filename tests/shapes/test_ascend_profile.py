import pytest

from ascmm import InputError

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
        (row("MatMul", "64,8;64,96", "8,96"), "8x96x64 fp16 kn"),
        (row("MatMulV2", "8,64;64,64", "8,64"), "8x64x64 fp16 nk"),
        (row("MatMulV2", "8,64;96,64;96", "8,96"), "8x96x64 fp16 nk bias"),
        (
            row("MatMulV2", "8,64;96,64;", "8,96", "DT_BF16;DT_BF16;DT_UNDEFINED", out_dtype="FLOAT"),
            "8x96x64 bf16>fp32 nk",
        ),
        (row("MatMul", "8,64;6,4,16,16", "8,96", formats=NZ), "8x96x64 fp16 nz"),
        (row("MatMul", "8,60;4,6,16,16", "8,90", formats=NZ), "8x90x60 fp16 nz"),
        (quantised("8,64;3,4,16,32;96", "8,96", "UINT64"), "8x96x64 int8>fp16 nz"),
        (quantised("2,4,64;3,4,16,32;96;;96", "2,4,96", "UINT64;FLOAT;INT32"), "8x96x64 int8>fp16 nz bias"),
        (quantised("96,64;3,4,16,32;96;96", "96,96", "FLOAT;FLOAT"), "96x96x64 int8>fp16 nz"),
        (quantised("96,64;3,4,16,32;96;96;96", "96,96", "FLOAT;FLOAT;FLOAT"), "96x96x64 int8>fp16 nz bias"),
    ],
)
def test_each_call_is_worked_out_from_its_tensors_and_counted(listed, text, problem):
    assert listed(HEADER + text + row("Add", "8,64;8,64", "8,64") + text) == {problem: 2}


def test_op_summary_spells_its_header_differently(listed):
    assert listed(f"Op Name,OP Type,Task Duration(us),{TENSORS}\n{PLAIN}") == listed(HEADER + PLAIN)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (row("BatchMatMulV2", "2,8,64;2,64,96", "2,8,96"), "batched"),
        (row("QuantBatchMatmulV3", "2,8,64;2,64,96", "2,8,96"), "batched"),
        (row("GroupedMatmul", "8,64;4,64,96", "8,96"), "grouped"),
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
