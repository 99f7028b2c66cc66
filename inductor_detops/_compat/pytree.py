"""Nested lists of tensors or nodes."""

from torch.utils._pytree import tree_leaves, tree_map_only
