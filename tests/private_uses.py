"""Finds, in parsed source, the uses of torch's private names and the patches of its functions."""

import ast
import re

import torch

_PYTHONS = {"_asdict", "_fields", "_getframe", "_replace"}
_HOLDERS = (
    torch,
    torch.Tensor,
    torch.nn.Module(),
    torch.ops.aten.add.Tensor,
    torch.autograd.Function,
)
_TORCHS = {name for holder in _HOLDERS for name in dir(holder)}
_LOOKUPS = ("attr", "attrgetter", "methodcaller", "import_module")
_PATCHERS = ("setattr", "delattr", "swapped", "replaced")


def is_private(name):
    return re.fullmatch(r"_[a-z]\w*|_C", name) is not None


def private_uses(trees):
    """A private name is torch's unless a class of `trees` defines it, or it names an ATen op."""
    ours = _PYTHONS.union(*map(_members_defined, trees.values()))
    found = []
    for module, tree in trees.items():
        torchs = _names_from_torch(tree)
        uses = (x for x in ast.walk(tree) if _is_private_use(x, ours) or _patches(x, torchs))
        found += [f"{module}:{node.lineno}  {ast.unparse(node)}" for node in uses]
    return found


def _members_defined(tree):
    names = set()
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for member in kind.body:
            if isinstance(member, ast.FunctionDef):
                names.add(member.name)
            else:
                names.update(x.id for x in ast.walk(member) if isinstance(x, ast.Name))
        names.update(x.attr for x in ast.walk(kind) if _is_store(x) and _root(x) == "self")
    return names


def _names_from_torch(tree):
    return {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if getattr(node, "module", alias.name).startswith(("torch", "refimpl._torch_compat"))
    } - {"patches"}


def _is_private_use(node, ours):
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return is_private(name) and name not in ours
        case ast.Attribute(holder, name) if is_private(name):
            is_op = re.fullmatch(r"aten|torch\.ops\.\w+", ast.unparse(holder))
            return not is_op and (name in _TORCHS or name not in ours)
        case ast.Constant(str(name)):
            return is_private(name) and name in _TORCHS and not hasattr(torch.ops.aten, name)
        case ast.Call(func, args) if _called(func).endswith(_LOOKUPS):
            texts = [str(x.value) for x in args[:2] if isinstance(x, ast.Constant)]
            return any(is_private(x) and x not in ours for text in texts for x in text.split("."))
    return False


def _called(func):
    return getattr(func, "id", None) or getattr(func, "attr", "")


def _patches(node, torchs):
    match node:
        case ast.Import() | ast.ImportFrom():
            return any(
                "mock" in x for x in (getattr(node, "module", ""), *(a.name for a in node.names))
            )
        case ast.Call(func, [ast.Tuple([holder, *_]), *_]) | ast.Call(func, [holder, *_]):
            return _called(func).endswith(_PATCHERS) and _root(holder) in torchs
        case ast.Tuple([holder, ast.Constant(str()), *_]):
            return _root(holder) in torchs and not ast.unparse(holder).startswith("torch.ops.")
    return _is_store(node) and _root(node) in torchs


def _is_store(node):
    return isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)


def _root(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)
