"""A new score, with a column and a warning: the length of the longest sample."""

from fixedpoint_flow.scores.base import Limit, Score


class Longest(Score):
    name, label, column = "longest", "longest sample", "main"
    limit = Limit("long: {} tokens", -1, 0)

    def measure(self, samples):
        return max(map(len, samples.rows))
