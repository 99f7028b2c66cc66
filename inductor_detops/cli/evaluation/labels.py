"""Which category each of a model's labels stands for. Nothing in a bare number tells, so nothing is guessed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..console import InputError

if TYPE_CHECKING:
    from .annotations import Annotations

Mapping = dict[int, int]
RULES = {
    "names": "a label is the category with its class's name",
    "ids": "a label is a category's id",
    "from-0": "labels count the categories from 0, in the order of their ids",
    "from-1": "labels count the categories from 1, in the order of their ids",
}
_MOST_NAMED = 5


def by_number(annotations: "Annotations") -> dict[str, Mapping]:
    ids = list(annotations.categories)
    return {"ids": {each: each for each in ids}, "from-0": dict(enumerate(ids)), "from-1": dict(enumerate(ids, 1))}


def mapping_for(rule: str | Mapping, names: Sequence[str], annotations: "Annotations") -> Mapping:
    if rule == "names":
        return _by_name(names, annotations)
    if isinstance(rule, str):
        return by_number(annotations)[rule]
    if unknown := [each for each in rule.values() if each not in annotations.categories]:
        raise InputError(f"--labels names the id {unknown[0]}, which no category has")
    return rule


def unreached(mapping: Mapping, annotations: "Annotations") -> str:
    """The categories that have objects but no label."""
    left = {each["category_id"] for each in annotations.objects} - set(mapping.values())
    return _listed([repr(annotations.categories[each]) for each in sorted(left)])


def summary(mapping: Mapping, annotations: "Annotations") -> str:
    pairs = sorted(mapping.items())
    return _listed([f"{label} is {annotations.categories[each]!r} (id {each})" for label, each in pairs], most=3)


def _by_name(names: Sequence[str], annotations: "Annotations") -> Mapping:
    advice = (
        "say how its labels give category ids: --labels ids (they are the ids), from-0 or from-1 (they count the "
        "categories in the order of their ids), or pairs such as 1=3,2=7"
    )
    if not names:
        raise InputError(f"the model does not name its classes, so {advice}")
    used = {each["category_id"] for each in annotations.objects}
    ids: dict[str, int] = {}
    # Some tools add a parent category, which has no objects and may have the name of its child.
    for each in sorted(annotations.categories, key=used.__contains__):
        if ids.get(name := _plain(annotations.categories[each])) in used:
            raise InputError(f"the categories {ids[name]} and {each} are both called {name!r}, so {advice}")
        ids[name] = each
    mapping = {label: ids[_plain(name)] for label, name in enumerate(names) if _plain(name) in ids}
    if lacking := unreached(mapping, annotations):
        raise InputError(f"the model has no class called {lacking}, so {advice}")
    return mapping


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _listed(items: Sequence[str], most: int = _MOST_NAMED) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most} more" * (len(items) > most)
