"""A kernel's revision follows the content of all that it names, wherever that is installed."""

import sys
from types import ModuleType

import pytest

from tests.user_kernels.relu import define

CONSTANT = "FLOOR = 0.0"
HELPERS = {
    "cache": "import functools\n@functools.cache\ndef FLOOR():\n    return {}",
    "staticmethod": "class FLOOR:\n    @staticmethod\n    def get():\n        return {}",
    "classmethod": "class Base:\n    @classmethod\n    def _get(cls):\n        return {}\nclass FLOOR(Base): pass",
    "property": "class Settings:\n    @property\n    def floor(self):\n        return {}\nFLOOR = Settings()",
    "bound method": "class Settings:\n    def get(self):\n        return {}\nFLOOR = Settings().get",
    "settings": "class Settings: pass\nFLOOR = Settings()\nFLOOR.itself = FLOOR\nFLOOR.value = {}",
    "slots": "class Settings:\n    __slots__ = ('value',)\nFLOOR = Settings()\nFLOOR.value = {}",
    "namespace": "import types\nFLOOR = types.SimpleNamespace(get=lambda: {})",
    "keyword default": "def FLOOR(*, value=float('{}')):\n    return value",
    "one of two objects": "parts = {{1: [1], 2: [2]}}\nFLOOR = [parts[1], parts[2], parts[{}]]",
    "one of two lambdas": "FLOOR = [None, lambda x: x + 1, lambda x: x - 1][{}]",
    "no source": "LEVEL = {}\nFLOOR = eval('lambda: LEVEL')",
    "array": "FLOOR = np.eye(99)\nFLOOR[50, 50] = {}",
    "module": "import types\nsettings = types.ModuleType('mine')\nsettings.value = {}\nFLOOR = lambda: settings.value",
}


def revision(folder, text):
    return define(folder, CONSTANT, text).definition.revision


@pytest.mark.parametrize("name", HELPERS)
def test_an_edit_to_what_the_kernel_names_is_seen(tmp_path, name):
    first, same, other = (revision(tmp_path, HELPERS[name].format(value)) for value in (1, 1, 2))
    assert first == same != other


def test_the_order_of_a_set_does_not_count(tmp_path):
    assert revision(tmp_path, "FLOOR = {0, 8}") == revision(tmp_path, "FLOOR = {8, 0}")


def test_an_installed_kernel_changes_with_its_content_alone(tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    assert revision(tmp_path, CONSTANT) == revision(installed, CONSTANT) != revision(installed, "FLOOR = 1.0")


@pytest.mark.parametrize(("statement", "use"), [("import mine", "mine.value"), ("from mine import value", "value")])
def test_an_import_inside_a_function_is_followed(tmp_path, monkeypatch, statement, use):
    monkeypatch.setitem(sys.modules, "mine", mine := ModuleType("mine"))
    found = []
    for mine.value in (1, 1, 2):
        found.append(revision(tmp_path, f"def FLOOR():\n    {statement}\n    return {use}"))
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(("values", "is_same"), [([256, 512], True), ([256, -1], False), ([256, "all"], False)])
def test_the_order_of_a_knobs_values_counts_if_configs_store_their_places(tmp_path, values, is_same):
    first, second = (define(tmp_path, "[256, 1024, 4096]", repr(each)).definition for each in (values, values[::-1]))
    assert (first.revision == second.revision) == is_same
