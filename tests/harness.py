def error(got, want):
    """Relative error in the Frobenius norm. An all-zero result scores 1."""
    got, want = got.detach().double(), want.detach().double()
    return float((got - want).norm() / want.norm())
