"""From frames and formulas to arrays and labels."""
