import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascmm import InputError, Problem, Shape, read_shapes
from ascmm.dtypes import parse_dtype
from ascmm.schemes import LAYOUTS, X_LAYOUTS
from ascmm.shapes import write_shapes
from ascmm.shapes.plain_csv import text_to_append
from ascmm.shapes.table import as_text, from_text

CLEAN = "m,n,k,dtype\n16,4096,512,bf16\n128,512,1024,fp16\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,,\n \t\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "   "),
        CLEAN.upper().strip(),
        "# " + CLEAN,
        f"```csv\n{CLEAN}```\n",
        "| m | n | k | dtype |\n|--:|--:|--:|---|\n| 16 | 4096 | 512 | bf16 |\n| 128 | 512 | 1024 | fp16 |\n",
        CLEAN.replace("4096", "'4096'").replace("bf16", "\u201cbf16\u201d"),
        CLEAN.replace("4096", '"4096"'),
        CLEAN.replace("4096", ' "4,096"'),
        CLEAN.replace("4096", "4096.0"),
        CLEAN.replace("4096", "4.096E+03"),
        CLEAN.replace("fp16", "half").replace("bf16", "torch.bfloat16"),
        CLEAN.replace("fp16", ""),
        CLEAN + "Total,4608,1536,\n",
        "Model: one shape per row, as M, N, K\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "# m,n,k\n" + CLEAN + "# the end\n",
        '#,K,notes,N,M,Data Type\n1,512,"two\nlines",4096,16,bf16\n2,1024,,512,128,float16\n',
        CLEAN.replace("4096", "4\xa0096").replace("fp16", "\u201cfp16\u201d").encode("cp1252"),
        "name,shape,dtype\r\ncafé,16×4096×512,bf16\r\n,128×512×1024,\r\n".encode("cp1252"),
        "shape,dtype\n16x4096x512,bf16\n128 X 512 X 1024,fp16\n",
    ],
)
def test_every_way_of_saving_gives_the_same_list(listed, text):
    assert listed(text) == {"16x4096x512 bf16 nk": 1, "128x512x1024 fp16 nk": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("128", "0"), "line 3: m must be a positive whole number, not '0'"),
        (CLEAN.replace("4096", "-4096"), "line 2: n must be a positive whole number"),
        (CLEAN.replace("1024", "10.5"), "line 3: k must be a positive whole number"),
        (CLEAN.replace("128", "#REF!"), "line 3: m must be"),
        (CLEAN.replace("128", "128.000"), "line 3: m '128.000' may be 128 or 128000"),
        (CLEAN.replace("4096", "4,096"), "line 2: the row has 5 cells"),
        ("m,n,k,count\n16,4,096,512\n", "line 2: k has '096'; write each number with no separator"),
        (CLEAN.replace("4096", ""), "line 2: n is missing"),
        (CLEAN.replace("bf16", "bf61"), "line 2: unknown dtype 'bf61'"),
        (CLEAN.replace("bf16", '"bf16'), "line 2: .* check its quotes"),
        (CLEAN.replace("dtype", "dtpye"), "line 1: unknown column 'dtpye'; did you mean 'dtype'"),
        (CLEAN.replace("k,", "kk,"), "line 1: the header has no column 'k'"),
        (CLEAN.replace("dtype", "M"), "line 1: the header has the column 'm' twice"),
        ("A title\n\nm,n,k,bias\n1,2,3,maybe\n", "line 4: bias must be true or false"),
        ("m,n,k,live_share\n1,2,3,4\n", "line 2: live_share must be above 0 and at most 1"),
        ("m,n,k,layout,trans_b\n1,2,3,kn,T\n", "line 2: trans_b says that the layout is nk"),
        ("transA,transB,m,n,k,lda,a_type\nT,N,1,2,3,3,f16_r\n", "line 1: .* column-major"),
        ("16,4096,512\n", "line 1: .* needs a header row"),
        ("m,n,k\n", "no usable shape"),
        ("", "no usable shape"),
        (CLEAN.encode("utf-16-le"), "not text in UTF-8"),
        (CLEAN.encode() + b"# \x81\n", "not text in UTF-8"),
        ("name|m|n|k|count\ncafé|16|512|256|2\n".encode("cp1252"), "line 2: .*as UTF-8"),
        ("m,n,k,\xa0bias\n16,512,256,true\n".encode("cp1252"), "line 1: .*did you mean 'bias'"),
    ],
)
def test_bad_input_names_file_line_and_cause(read, text, message):
    with pytest.raises(InputError, match=f"input.*{message}"):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
@pytest.mark.parametrize("name", ["注意力输出投影", "门", "×", "東"])
def test_a_name_reads_the_same_in_each_encoding(read, encoding, name):
    text = f"name\tm\tn\tk\r\n{name}\t1\t2\t3\r\n"
    assert read(text.encode(encoding)) == [Shape(Problem(1, 2, 3), name)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
@pytest.mark.parametrize("title", ["", "# ····\n"])
def test_text_that_is_mostly_symbols_is_read_in_each_encoding(listed, encoding, title):
    assert listed(f"{title}512×2×4096\n512×8×2\n".encode(encoding)) == {"512x2x4096 fp16 nk": 1, "512x8x2 fp16 nk": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16"])
@pytest.mark.parametrize("sample_bytes", [60, 61, 62])
def test_the_encoding_is_told_from_the_start_of_a_long_file(read, monkeypatch, encoding, sample_bytes):
    monkeypatch.setattr("ascmm.shapes.text_file.SAMPLE_BYTES", sample_bytes)
    text = "m,n,k,name\n" + "1,2,3,注意力输出投影\n" * 20
    assert read(text.encode(encoding)) == [Shape(Problem(1, 2, 3), "注意力输出投影", 20)]


def test_a_table_may_be_headed_and_totalled_in_chinese(read):
    text = "名称|M|N|K|数据类型|偏置|调用次数\n门|1|2|3|bf16|是|4\n合计|1|2|3|||4\n"
    assert read(text.encode("gbk")) == [Shape(Problem(1, 2, 3, "bf16", bias=True), "门", 4)]


def test_a_bare_list_of_shapes_needs_no_header(listed):
    assert listed("My shapes\n1x2x3\n\n4*5*6\n") == {"1x2x3 fp16 nk": 1, "4x5x6 fp16 nk": 1}


def test_options_apply_only_where_a_row_names_none(listed):
    text = "m,n,k,dtype,layout\n,64,32,,\n4,64,32,fp32,kn\n"
    assert listed(text, m=[1, 2], dtype="bfloat16", layout="nz") == {
        "1x64x32 bf16 nz": 1,
        "2x64x32 bf16 nz": 1,
        "4x64x32 fp32 kn": 1,
    }


def test_any_field_may_be_an_option(listed):
    options = {"dtype": "int8", "out_dtype": "bfloat16", "token_scale": True, "groups": 4}
    assert listed("m,n,k,groups\n1,2,3,\n1,2,3,1\n", **options) == {
        "1x2x3 int8>bf16 nk token_scale groups=4": 1,
        "1x2x3 int8>bf16 nk token_scale": 1,
    }


@pytest.mark.parametrize(
    "option", [{"dtype": "fp16"}, {"m": 4}, {"tp": 2}, {"ep": 2}, {"engine": "transformers"}, {"speculative": 2}]
)
def test_an_option_that_has_no_effect_says_so(listed, caplog, option):
    assert listed(CLEAN, **option) == listed(CLEAN)
    [message] = caplog.messages
    assert message.startswith(f"--{min(option)} has no effect")


@pytest.mark.parametrize("header", ["trans_a,trans_b", "TransA,TransB", "transpose_x1,w_transposed"])
@pytest.mark.parametrize(("no", "yes"), ["01", "NT", "nt", ("FALSE", "true")])
def test_transposes_are_row_major(listed, header, no, yes):
    text = f"m,n,k,{header}\n1,2,3,{no},{no}\n1,2,3,{no},{yes}\n1,2,3,{yes},{no}\n"
    assert list(listed(text)) == ["1x2x3 fp16 kn", "1x2x3 fp16 nk", "1x2x3 fp16 kn x_layout=km"]


def test_rows_appended_to_a_released_file_keep_their_fields(listed):
    old = "m,n,k,dtype,count,out_dtype,bias,layout,name\n1,2,3,fp16,1,fp16,false,nk,\n"
    new = text_to_append([Shape(Problem(1, 2, 3, groups=4))], first_line=old.split()[0])
    assert listed(old + new) == {"1x2x3 fp16 nk": 1, "1x2x3 fp16 nk groups=4": 1}


@pytest.mark.parametrize("name", ["Total", "#1"])
def test_an_export_may_name_a_shape_anything(read, name):
    assert read(f"name,m,n,k,dtype,out_dtype,layout\n{name},1,2,3,fp16,fp16,nk\n") == [Shape(Problem(1, 2, 3), name)]


def test_a_column_that_is_not_read_is_named(listed, caplog):
    caplog.set_level("INFO")
    assert listed("m,n,k,type,\n1,2,3,bf16,\n") == {"1x2x3 fp16 nk": 1}
    assert "ignored the columns ['type']" in caplog.text


def test_only_equal_problems_merge(read):
    shapes = read("name,m,n,k,bias,count\nq,1,2,3,false,4\nk,1,2,3,no,5\nv,1,2,3,TRUE,6\n")
    assert shapes == [Shape(Problem(1, 2, 3), "q", 9), Shape(Problem(1, 2, 3, bias=True), "v", 6)]


def test_a_row_that_may_be_a_comment_is_not_lost_in_silence(listed, caplog):
    assert listed("name,m,n,k\n#1,4,5,6\nqkv,1,2,3\n") == {"1x2x3 fp16 nk": 1}
    assert "skipped 1 row (on line 2): commented out" in caplog.text


sizes = st.integers(1, 2**24)
dtypes = st.sampled_from(["fp16", "bf16", "int8", "fp8"])
flags, layouts, x_layouts = st.booleans(), st.sampled_from(LAYOUTS), st.sampled_from(X_LAYOUTS)
problems = st.builds(
    Problem, sizes, sizes, sizes, dtypes, dtypes, flags, layouts, x_layouts, dtypes, flags, sizes, sizes
)
names = st.text("=+-@'\",;# aé名").map(lambda name: " ".join(name.split()))
shape_lists = st.lists(st.builds(Shape, problems, names, sizes), min_size=1, unique_by=lambda s: s.problem)


@given(shape_lists)
def test_a_written_list_reads_back_even_when_appended_to_itself(tmp_path_factory, shapes):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8") as stream:
        write_shapes(shapes, stream)
        write_shapes(shapes, stream)
    assert read_shapes(path) == [Shape(shape.problem, shape.name, 2 * shape.count) for shape in shapes]


def test_a_formula_is_written_as_text():
    stream = io.StringIO()
    write_shapes([Shape(Problem(1, 2, 3), "=cmd()")], stream)
    assert stream.getvalue().count(",'=cmd()\n") == 1


@given(st.text("=+-@' \t\ra"))
def test_escaping_is_safe_and_reversible(text):
    assert not as_text(text).lstrip().startswith(("=", "+", "-", "@"))
    assert from_text(as_text(text)) == text


@pytest.mark.parametrize(
    ("ours", "spellings"),
    [
        ("fp16", "FP16 half torch.float16 np.float16 DT_FLOAT16 f16"),
        ("bf16", "BFloat16 DT_BF16 torch.bfloat16"),
        ("fp32", "float FLOAT float32 tf32"),
        ("int8", "torch.int8 i8 INT8"),
        ("fp8", "torch.float8_e4m3fnuz Float8_e5m2 fp8_e4m3"),
    ],
)
def test_dtype_spellings(ours, spellings):
    assert {parse_dtype(spelling) for spelling in spellings.split()} == {ours}
