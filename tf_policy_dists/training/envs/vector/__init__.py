"""The adapter for vector environments: Gymnasium's, SuperSuit's and EnvPool's."""
