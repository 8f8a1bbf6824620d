"""Off-policy evaluation: what a policy would have earned, judged from the logs of another."""
