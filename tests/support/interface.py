"""What a program or a saved workflow can rely on, as plain data. tests/released holds it for each release."""

import argparse
import importlib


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
