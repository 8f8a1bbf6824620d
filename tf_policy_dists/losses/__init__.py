"""Returns, advantages and the losses of PPO, SAC, cloning and logs, as pure functions.

Every function takes tensors or NumPy arrays, runs eagerly, in a graph and under XLA, and returns
one value per row, not reduced. Shapes that differ are refused, because [B] against [B, 1] would
silently broadcast to [B, B]. A loss is float64 if its first argument is, and otherwise float32.
"""

import importlib

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Importing TensorFlow registers our Keras classes, and some of them import losses. Doing it here
# means that they never find a half-imported module in this folder.
importlib.import_module("tensorflow")
