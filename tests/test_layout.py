"""The package's shape, as docs/architecture.md draws it."""

import ast
import graphlib
import tomllib

from tiny import ROOT

PACKAGE = ROOT / "cifar_jax"
LAYERS = [
    {"errors", "files", "plugins", "progress"},
    {"config"},
    {"ops", "parallel"},
    {"data", "transforms", "models", "metrics", "optim"},
    {"runs"},
    {"inference"},
    {"analysis"},
    {"reports"},
    {"training"},
    {"cli"},
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"  # which only gathers the public names
}


def imported_by(path):
    """The package's modules that a file imports anywhere, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


IMPORTS = {name: set(imported_by(path)) & set(MODULES) for name, path in MODULES.items()}


def test_the_root_has_at_most_eight_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def test_imports_point_one_way():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    backwards = [
        (name, other)
        for name, others in IMPORTS.items()
        for other in others
        if depth[other.split(".")[1]] > depth[name.split(".")[1]]
    ]
    assert backwards == []


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_the_kernels_know_no_net():
    used = {other.split(".")[1] for name in IMPORTS if ".ops" in name for other in IMPORTS[name]}
    assert used <= {"ops", *LAYERS[0]}


def test_every_folder_is_installed():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    folders = {name for name, path in MODULES.items() if path.name == "__init__.py"}
    assert set(declared) == {"cifar_jax", "cifar_jax.configs", *folders}
