"""Adding an op or a library from outside the package, in the way that its own are added. See docs/extending.md."""

from ..integrations.integration import register_integration
from ..integrations.patches import fingerprint
from ..ops.definition import OpDefinition, Policy
from ..ops.registration import register_op

__all__ = ["OpDefinition", "Policy", "fingerprint", "register_integration", "register_op"]
