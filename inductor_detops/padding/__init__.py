"""Rewrites a graph so that the number of rows that a filter or an NMS leaves stays on the device.

A tensor with such a size gets a *twin*, which has as many rows as there can be at most. Its first rows are the tensor's
own, in their order, so an index means the same in both. The rest is padding, and may hold anything.
"""
