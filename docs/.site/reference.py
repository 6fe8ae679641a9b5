"""A Griffe extension that adapts jaxdet's source for the API reference."""

import re
from collections.abc import Iterable

import griffe

_DOCTEST_PATTERN = re.compile(r"^( *)>>> .*(\n\1 *\S.*)*", re.MULTILINE)
_DOCTEST_OPTION_PATTERN = re.compile(r" *# doctest:.*")
_KIND_ORDER = ["function", "class", "attribute", "type alias", "module"]


class Reference(griffe.Extension):
    """The hooks that Griffe calls while it loads the package."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Wraps doctests in code fences, because Markdown would render them as block quotes."""
        if obj.docstring:
            fenced_text = _DOCTEST_PATTERN.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)
            obj.docstring.value = _DOCTEST_OPTION_PATTERN.sub("", fenced_text)

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        """Sets the exports of `pkg` and of each subpackage, sorted by kind and name."""
        subpackages = [module for module in pkg.modules.values() if module.is_subpackage]
        for package in (*subpackages, pkg):
            names = _get_public_names(package)
            for name in names:
                member = package[name]
                if member.is_module and name in member.members:  # A submodule hides the function of the same name.
                    package.members[name] = griffe.Alias(name, member[name], parent=package)
            package.exports = sorted(names, key=lambda name: (_KIND_ORDER.index(package[name].kind.value), name))

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        """Expands a detector's `Settings` attribute to its class, and removes the members without a docstring."""
        if cls.docstring:
            _ = cls.docstring.parsed  # The `Attributes` section reads its types from the members removed below.
        for name, member in list(cls.members.items()):
            if name == "Settings" and member.is_attribute and member.value.canonical_name in cls.parent.members:
                cls.members[name] = griffe.Alias(name, member.value.canonical_path, parent=cls)
            elif not member.docstring and name != "__init__":
                del cls.members[name]


def _get_public_names(package: griffe.Module) -> Iterable[str]:
    """Returns the names in `__all__`, or for a lazily loaded package those that its `__init__.pyi` imports."""
    if "lazy_loader" in package.imports:
        return package.imports.keys() - {"lazy_loader"}
    return package.exports or ()
