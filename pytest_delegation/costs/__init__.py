"""Does the program fit? Its memory and cycles, and the budgets on them."""
