"""Who takes part in the race, and how its results are judged and drawn."""
