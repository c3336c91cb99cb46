"""The names under which the tests of hierarchical runs import benchmarks/traffic.py."""

from benchmarks.traffic import formula, on_hosts, traffic

__all__ = ["formula", "on_hosts", "traffic"]
