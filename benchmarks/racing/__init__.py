"""The race's links, and how its results are judged and drawn."""
