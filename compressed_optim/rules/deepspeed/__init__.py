"""The published rules, as DeepSpeed 0.19.6 has them. docs/published-rule.md lists our changes."""
