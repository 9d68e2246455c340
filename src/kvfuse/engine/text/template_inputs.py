"""Which of a Jinja template's variables are its caller's to give."""

from collections.abc import Iterable

from jinja2 import nodes
from jinja2.meta import find_undeclared_variables

# The variables that every way to a place has set, or None if no way leads there.
_Set = frozenset[str] | None


def inputs(template: nodes.Template) -> set[str]:
    """Those that it may read before it sets them. Jinja's own list has any that a branch sets."""
    walk = _Walk()
    walk.through(template.body, frozenset())
    return find_undeclared_variables(template) & walk.read_unset


class _Walk:
    def __init__(self) -> None:
        self.read_unset: set[str] = set()

    def through(self, body: Iterable[nodes.Node], known: _Set) -> _Set:
        for node in body:
            if known is not None:
                known = self._past(node, known)
        return known

    def _past(self, node: nodes.Node, known: frozenset[str]) -> _Set:
        match node:
            case nodes.Name(ctx="load") | nodes.NSRef():
                self.read_unset |= {node.name} - known
                return known
            case nodes.Name():
                return known | {node.name}
            case nodes.Assign():
                return self.through([node.node, node.target], known)
            case nodes.If():
                self.through([branch.test for branch in (node, *node.elif_)], known)
                bodies = [*(branch.body for branch in (node, *node.elif_)), node.else_]
                ends = [end for body in bodies if (end := self.through(body, known)) is not None]
                return frozenset.intersection(*ends) if ends else None
            case nodes.For():
                self.through([node.iter, *node.else_], known)
                self.through(filter(None, [node.target, node.test, *node.body]), known)
                return known
            case nodes.With():
                self.through([*node.values, *node.targets, *node.body], known)
                return known
            case nodes.AssignBlock():
                self.through(node.iter_child_nodes(exclude=["target"]), known)
                return self._past(node.target, known)
            case nodes.Macro():
                self.through(node.iter_child_nodes(), known | {node.name})
                return known | {node.name}
            case nodes.Output() if any(map(_raises, node.nodes)):
                self.through(node.nodes, known)
                return None
        self.through(node.iter_child_nodes(), known)
        return known


def _raises(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Call) and node.node == nodes.Name("raise_exception", "load")
