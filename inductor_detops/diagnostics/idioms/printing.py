"""``print``, logging and warnings."""

import ast
import re

from .site import Fix, Site, code

_SPEAKS = re.compile(
    r"(p?print|pprint\.pprint|warnings\.warn|sys\.std(out|err)\.write"
    r"|.*log.*\.(debug|info|warn|warning|error|critical|exception|log))",
    re.IGNORECASE,
)


def printing(site: Site) -> Fix | None:
    match site.statement:
        case ast.Expr(value=ast.Call(func=function)) if _SPEAKS.fullmatch(code(function)):
            step = "\t" if site.lines[site.statement.lineno - 1].startswith("\t") else "    "
            guarded = f"if not torch.compiler.is_compiling():\n{step}{code(site.statement)}"
            alone = not site.lines[site.statement.lineno - 1].encode()[: site.statement.col_offset].strip()
            return Fix(
                "printing",
                "A graph cannot print. Keep the message for eager runs, or return the value and print it outside.",
                site.rewrite([(site.statement, guarded)]) if alone else None,
            )
    return None
