"""Tell the API reference a lazy package's public names, which exist only when it is imported."""

import importlib

import griffe


class PublicNames(griffe.Extension):
    def on_module_members(self, *, mod: griffe.Module, **context: object) -> None:
        if "on_first_use" in mod.members and mod.is_init_module:
            mod.exports = list(importlib.import_module(mod.path).__all__)
