"""Within a crate, dependencies point down: no two top-level modules use each other, however indirectly."""

import graphlib
import re
from pathlib import Path

import pytest

CRATES = sorted(Path(__file__).parents[1].glob("crates/*/src"))


def code_of(path):
    """Without comments and tests, which may use anything."""
    return re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\nmod \w+ \{|#\[(?:tokio::)?test\]", path.read_text())[0])


def dependencies(source):
    modules = {path.stem for path in source.iterdir()} - {"lib", "main"}
    exports = re.findall(r"use (\w+)::([^;]+);", code_of(source / "lib.rs"))
    homes = {name: module for module, names in exports if module in modules for name in re.findall(r"\w+", names)}
    homes |= {module: module for module in modules}
    graph = {module: set() for module in modules}
    for path in source.rglob("*.rs"):
        module = Path(path.relative_to(source).parts[0]).stem
        if module in modules and path.stem != "tests":
            for group, name in re.findall(r"\bcrate::(?:\{([^;]+)\};|(\w+))", code_of(path)):
                firsts = re.findall(r"(?<![:\w])\w+", re.sub(r"::\{[^}]*\}", "", group or name))
                graph[module] |= {homes[first] for first in firsts if first in homes} - {module}
    return graph


@pytest.mark.parametrize("source", CRATES, ids=lambda source: source.parent.name)
def test_modules_form_no_cycle(source):
    graphlib.TopologicalSorter(dependencies(source)).prepare()


def test_a_cycle_through_an_export_is_found(tmp_path):
    files = {"lib": "pub use a::{First, Second};", "a": "use crate::b::Third;", "b": "use crate::{Second, c::{d, e}};"}
    for name, code in (files | {"c": "// crate::a"}).items():
        (tmp_path / f"{name}.rs").write_text(code)
    assert dependencies(tmp_path) == {"a": {"b"}, "b": {"a", "c"}, "c": set()}
    with pytest.raises(graphlib.CycleError):
        test_modules_form_no_cycle(tmp_path)
