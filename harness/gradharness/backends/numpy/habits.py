"""What CuPy's functions do on a real GPU besides computing."""

# The size of the result depends on the values, or the arguments are checked on the host.
READS = frozenset(
    """argwhere bincount compress extract flatnonzero nonzero unique unique_all unique_counts
    unique_inverse unique_values""".split()
)
# cuSOLVER reports convergence through the host.
STATUS_READS = frozenset(
    """linalg.eigh linalg.eigvalsh linalg.svd linalg.svdvals linalg.pinv linalg.lstsq""".split()
)
# Host arrays are accepted, and copied across.
UPLOADS = frozenset("take add.at".split())

ALL = READS | STATUS_READS | UPLOADS

METHODS = """all any argmax argmin argpartition argsort astype choose clip compress conj conjugate
    copy cumprod cumsum diagonal dot fill flatten max mean min nonzero partition prod put ravel
    repeat reshape round searchsorted sort squeeze std sum swapaxes take trace transpose var
    view""".split()
