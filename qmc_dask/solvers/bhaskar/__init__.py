"""The two algorithms of Bhaskar's paper, which bound the rank and every entry."""
