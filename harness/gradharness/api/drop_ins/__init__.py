"""`gradcheck`, `gradgradcheck` and `check_grads`: our checks, and then the original's."""
