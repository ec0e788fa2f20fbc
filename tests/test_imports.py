import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import ascmm


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("ascmm", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 100  # a circle raises CycleError, which names it


def test_a_search_for_a_class_finds_one():
    sources = (path.read_text() for path in Path(ascmm.__file__).parent.rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert len(names) > 100 and [name for name in names if names[name] > 1] == []
