"""A detector's layers in int8, through torchao's PT2E flow.

``layers`` writes each layer as one convolution, ``quantizer`` tells torchao which tensors become bytes, and ``fusing``
turns the graph that torchao gives back into our two ops. ``quantizing`` runs these in turn.
"""
