"""Say in words why a guard failed."""

import re
from collections.abc import Mapping

_TENSOR = r"tensor '(?P<name>.*)'"
_CHANGE = r"expected (?P<was>.*?), actual (?P<now>.*?)\.?( Guard failed on a parameter.*)?"
_PHRASES = (
    (rf"{_TENSOR} size mismatch at index (?P<dim>\d+)\. {_CHANGE}", "dimension {dim} of {name} was {was}, now {now}"),
    (rf"{_TENSOR} stride mismatch at index (?P<dim>\d+)\. {_CHANGE}", "stride {dim} of {name} was {was}, now {now}"),
    (rf"{_TENSOR} dtype mismatch\. {_CHANGE}", "the dtype of {name} was {was}, now {now}"),
    (rf"{_TENSOR} rank mismatch\. {_CHANGE}", "{name} had {was} dimensions, now {now}"),
    (rf"{_TENSOR} requires_grad mismatch.*", "whether {name} requires a gradient has changed"),
    (rf"{_TENSOR} dispatch key set mismatch.*", "the device, autocast state or inference mode of {name} has changed"),
    (r"GLOBAL_STATE changed: (?P<what>.*)", "a global setting has changed: {what}"),
    (r"len\((?P<name>.*)\) [=!]= (?P<was>\d+)", "the length of {name} is no longer {was}"),
    (r"___check_type_id\((?P<name>.*?), \d+\).*", "the type of {name} has changed"),
    (r"___check_obj_id\((?P<name>.*?), \d+\).*", "{name} is another object or value than before"),
    (r"(?P<name>.*) is None", "{name} is no longer None"),
    (
        r"2 <= (?P<name>\S*)\.size\(\)\[(?P<dim>\d+)\]",
        "dimension {dim} of {name} is now 0 or 1, which Dynamo treats apart",
    ),
    (r"(?P<name>\S*)\.size\(\)\[(?P<dim>\d+)\] == (?P<was>\d+)", "dimension {dim} of {name} is no longer {was}"),
)


def in_words(guard: str, values: Mapping[str, str]) -> str:
    """``values`` holds the plain arguments of the call that ``guard`` rejected."""
    condition = re.split(r"\s+# ", guard)[0].strip()
    condition = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", condition)
    condition = re.sub(r"___stack\d+", "an intermediate result", re.sub(r"G\['(\w+)'\]", r"\1", condition))
    for pattern, phrase in _PHRASES:
        if found := re.fullmatch(pattern, condition):
            return phrase.format(**found.groupdict())
    if found := re.fullmatch(r"([\w.\[\]']+) == (.*)", condition):
        name, was = found.groups()
        return f"{name} was {was}, now {values[name]}" if name in values else f"{name} is no longer {was}"
    return f"the code was compiled for {condition}, which no longer holds"
