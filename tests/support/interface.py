"""What a program or a saved workflow can rely on, as plain data. tests/released holds it for each release."""

import argparse
import ast
import importlib
import inspect
import re
import sys


def parameters(value):
    """Of a function, a class or a Triton kernel: each as [name, kind, default or None]. None if it has no signature."""
    try:
        listed = inspect.signature(getattr(value, "fn", value)).parameters.values()
    except (TypeError, ValueError):
        return None

    def default(each):
        plain = isinstance(each.default, str | int | float | tuple | None) and each.default != sys.executable
        return None if each.default is each.empty else repr(each.default) if plain else "..."

    return [[each.name, each.kind.name, default(each)] for each in listed if not each.name.startswith("_")]


def python_names(root):
    """By module, its public names, and for a class its methods too."""
    found = {}
    for path in sorted((root / "rocm_ninodes").rglob("*.py")):
        name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if name.endswith("__main__"):
            continue
        module, found[name] = importlib.import_module(name), {}
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                methods = [f"{node.name}.{each.name}" for each in node.body if isinstance(each, ast.FunctionDef)]
                own = [node.name, *methods * isinstance(node, ast.ClassDef)]
                found[name] |= {each: parameters(resolve(module, each)) for each in own if not re.search(r"\b_", each)}
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                targets = ast.walk(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                found[name] |= {each.id: None for each in targets if isinstance(each, ast.Name) and each.id[0] != "_"}
    return found


def resolve(module, name):
    for part in name.split("."):
        module = getattr(module, part)
    return module


def flags():
    """By command, each argument's spellings with its number of values, its choices and its default."""
    parser = importlib.import_module("rocm_ninodes.cli")._parser()
    (commands,) = (each for each in parser._actions if isinstance(each, argparse._SubParsersAction))
    return {
        name: {
            spelling: [
                each.nargs,
                list(each.choices or ()),
                each.default if isinstance(each.default, str | int) else None,
            ]
            for each in command._actions
            for spelling in each.option_strings or [each.dest]
            if each.dest != "help" and "python" not in spelling
        }
        for name, command in commands.choices.items()
    }


def node_inputs(nodes):
    """By node: its inputs in order, each as [name, optional, type, default, own choices], and its outputs."""

    def described(name, optional, kind, options=None):
        choices = (options or {}).get("options", []) if name == "precision" else []
        return [name, optional, kind if isinstance(kind, str) else "COMBO", (options or {}).get("default"), choices]

    return {
        name: {
            "inputs": [
                described(key, section == "optional", *spec)
                for section in ("required", "optional")
                for key, spec in node.INPUT_TYPES().get(section, {}).items()
            ],
            "outputs": list(node.RETURN_TYPES),
        }
        for name, node in nodes.items()
        if name.startswith("Ninodes")
    }
