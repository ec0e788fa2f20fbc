import pytest

from ascmm import InputError

TUNABLEOP = """\
Validator,PT_VERSION,2.9.0
GemmTunableOp_Half_TN,tn_96_8_64,Default,0.1
GemmTunableOp_Half_TN,tn_96_8_64_ld_64_64_96
GemmTunableOp_float_NN,nn_96_8_64_ld_96_64_96,Gemm_Rocblas_1,0.1
GemmAndBiasTunableOp_BFloat16_TN,tn_96_8_64_ld_64_64_96,Default,inf
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_Half_TN,tn_96_8_64_ld_64_64_96_rw_1_bias_None,Default,0.1
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Float8_e5m2_TN,tn_96_8_64_ld_64_64_96_rw_0_bias_Half
GemmStridedBatchedTunableOp_Half_TN,tn_96_8_64_B_4_ld_64_64_96,Default,0.1
GemmTunableOp_Half_NT,nt_96_8_64_ld_96_8_96
SyrkTunableOp_Half_NT,nt_96_8_64
"""
MSTUNER = """\
case_id,task_duration(us),device_id,operation,description,m,n,k,A,B,C
1,9.5,0,Gemm,basic_matmul_64x128x128,8,96,64,fp16:row,fp16:row,fp16:row
2,8.5,0,Gemm,basic_matmul_32x128x128,8,96,64,fp16:row,fp16:row,fp16:row
3,7.5,0,Gemm,quant_matmul,8,96,64,int8:row,int8:column,fp16:row
4,6.5,0,Gemm,grouped_matmul,8,96,64,fp16:row,fp16:row,fp16:row
"""


@pytest.mark.parametrize("delimiter", ",;\t")
def test_tunableop_swaps_m_and_n(listed, caplog, delimiter):
    assert listed(TUNABLEOP.replace(",", delimiter)) == {
        "8x96x64 fp16 nk": 2,
        "8x96x64 fp32 kn": 1,
        "8x96x64 bf16 nk bias": 1,
        "8x96x64 fp8>fp16 nk token_scale": 1,
        "8x96x64 fp16 nk batch=4": 1,
        "8x96x64 fp16 kn x_layout=km": 1,
        "8x96x64 fp8 nk bias": 1,
    }
    [message] = caplog.messages
    assert message.endswith("skipped 1 row (on line 10): an unknown operator")


def test_tunableop_columns_may_be_reordered(listed):
    assert listed("0.1,Default,tn_96_8_64,GemmTunableOp_Half_TN\n") == {"8x96x64 fp16 nk": 1}


def test_tunableop_names_the_line_of_a_bad_size(read):
    with pytest.raises(InputError, match="line 4: m must be a positive"):
        read(TUNABLEOP.replace("nn_96_8", "nn_96_0"))


def test_mstuner_rows_are_candidates_and_not_calls(listed, caplog):
    assert listed(MSTUNER) == {"8x96x64 fp16 kn": 1, "8x96x64 int8>fp16 nk": 1}
    assert "(on line 5): grouped" in caplog.text


def test_mstuner_keeps_groups_and_layouts(listed):
    text = "description,m,n,k,A,B,C,group_count\ngrouped_matmul_slice_m,8,96,64,fp16:row,fp16:zN,fp16:row,4\n"
    text += "basic_matmul,8,96,64,fp16:column,fp16:column,fp32:row,\n"
    assert listed(text) == {"8x96x64 fp16 kn_nz groups=4": 1, "8x96x64 fp16>fp32 nk x_layout=km": 1}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("M,N,K,q_dtype_w\n8, 96, 64,torch.float8_e4m3fn\t\n", "8x96x64 fp8 nk"),
        ("M,N,K,bias,dtype,outdtype,scaleAB\n8,96,64,True,torch.half,torch.float,False", "8x96x64 fp16>fp32 nk bias"),
        ("cu_num,M,N,K,libtype,splitK,us\n80,8,96,64,ck,0,1.5\n", "8x96x64 fp16 nk"),
        ("B,M,N,K\n16,8,96,64\n", "8x96x64 fp16 nk batch=16"),
    ],
)
def test_aiter(listed, text, problem):
    assert listed(text) == {problem: 1}


def test_a_row_of_aiters_experts_is_two_grouped_matmuls(listed):
    text = "token,model_dim,inter_dim,expert,topk,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1\n"
    text += "4,64,24,8,3,torch.bfloat16,torch.bfloat16,torch.bfloat16,QuantType.No,1\n"
    text += "1,64,24,8,2,torch.float16,torch.int8,torch.int8,QuantType.per_Token,0\n"
    assert list(listed(text)) == [
        "12x48x64 bf16 nk groups=8",
        "12x64x24 bf16 nk groups=8",
        "2x24x64 int8>fp16 nk token_scale groups=8",
        "2x64x24 int8>fp16 nk token_scale groups=8",
    ]
