"""The update rules, a file each. CONTRIBUTING.md shows how to add one."""
