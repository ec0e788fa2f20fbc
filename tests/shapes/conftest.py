import pytest

from ascmm import read_shapes


@pytest.fixture
def read(tmp_path):
    """Read this text as a file whose name tells nothing of its format."""

    def read(text, **options):
        path = tmp_path / "input"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_shapes([path], **options)

    return read


@pytest.fixture
def listed(read):
    """As `read`, giving each problem as it prints, with its count."""
    return lambda text, **options: {str(shape.problem): shape.count for shape in read(text, **options)}
