"""The public signatures as lines of text, and whether one still serves the callers of another."""

import ast
import functools
import inspect

import torchortho

#: The public names that no ``__all__`` lists, because each imports a framework.
CALLBACKS = ("training.HuggingFaceCallback", "training.LightningCallback")
#: Only the library constructs these, so they have no constructor to keep.
_RETURNED = ("Handle", "Solution")


def find(name):
    return functools.reduce(getattr, name.split("."), torchortho)


def modules():
    """Return the names of the public submodules."""
    return [name for name in dir(torchortho) if inspect.ismodule(getattr(torchortho, name))]


def names():
    """Return the name of each public class and function, from ``torchortho`` down."""
    own = [name for name in torchortho.__all__ if name not in modules()]
    return own + [f"{module}.{name}" for module in modules() for name in find(module).__all__]


def signature(name, thing=None):
    """Return a line such as ``as_matrix(weight, layout=None)``, or else the name alone."""
    thing = find(name) if thing is None else thing
    if isinstance(thing, type) and (thing.__name__ in _RETURNED or not _ours(thing.__init__)):
        return name
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(thing).parameters.values()
        if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def _ours(thing):
    return getattr(thing, "__module__", "").startswith("torchortho.")


def lines(name):
    """Return the signature of a public name, and for a class those of its members."""
    found, thing = [signature(name)], find(name)
    if not isinstance(thing, type):
        return found
    if "(" not in found[0]:
        fields = getattr(thing, "_fields", None) or getattr(thing, "__dataclass_fields__", ())
        found += [f"{name}.{field}" for field in fields if field[0] != "_"]
    for key, member in inspect.getmembers(thing):
        public = key[0] != "_" or key == "__call__"
        if public and callable(member) and _ours(member):
            found.append(signature(f"{name}.{key}", member))
        elif public and isinstance(member, property) and _ours(member.fget):
            found.append(f"{name}.{key}")
    return found


def _parameters(line):
    """Return the positional and the keyword-only parameters, each as its text."""
    arguments = ast.parse(f"def f({line.partition('(')[2] or ')'}: pass").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults

    def texts(parameters, defaults):
        pairs = zip(parameters, defaults, strict=True)
        return [p.arg if d is None else f"{p.arg}={ast.unparse(d)}" for p, d in pairs]

    keywords = texts(arguments.kwonlyargs, arguments.kw_defaults)
    keywords += ["*="] * bool(arguments.vararg) + ["**="] * bool(arguments.kwarg)
    return texts(arguments.args, defaults), keywords


def serves(new, old):
    """Say whether every call that suited ``old`` means the same to ``new``."""
    if "(" not in old:
        return True
    (positional, keywords), (old_positional, old_keywords) = _parameters(new), _parameters(old)
    now, before = {*positional, *keywords}, {*old_positional, *old_keywords}
    return (
        positional[: len(old_positional)] == old_positional
        and before <= now
        and all("=" in added for added in now - before)
    )
