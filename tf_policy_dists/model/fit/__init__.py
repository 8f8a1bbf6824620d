"""`PolicyModel.fit`: trains a policy on logged actions, through Keras's own loop."""
