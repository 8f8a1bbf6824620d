"""Runs `tf-policy-dists` in this process."""

from click.testing import CliRunner

from tf_policy_dists.cli import main


def invoke(*arguments):
    """The command's result. An error that the command doesn't turn into a message is raised."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
