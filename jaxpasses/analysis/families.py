"""Families of primitives, by name."""

CHEAP_ELEMENTWISE = frozenset(
    """abs add add_any and ceil clamp clz complex conj convert_element_type copy eq eq_to floor fma fmuladd ge gt
    imag integer_pow is_finite le le_to lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square
    or polynomial population_count pvary real reduce_precision round select_n shift_left shift_right_arithmetic
    shift_right_logical sign square stop_gradient sub xor""".split()
)
# XLA has vector code for these.
MODERATE_ELEMENTWISE = frozenset("div erf exp exp2 log logistic rem rsqrt sqrt tanh".split())
DEAR_ELEMENTWISE = frozenset(
    """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh digamma erf_inv erfc exp2m1 expm1
    igamma igamma_grad_a igammac lgamma log1p log2 log2p1 polygamma pow regularized_incomplete_beta sin sinh tan
    zeta acospi asinpi atan2pi atanpi cospi random_gamma_grad sinpi tanpi""".split()
)
# These sum a series until it converges.
ITERATING = frozenset("igamma igamma_grad_a igammac random_gamma_grad regularized_incomplete_beta".split())
ELEMENTWISE = CHEAP_ELEMENTWISE | MODERATE_ELEMENTWISE | DEAR_ELEMENTWISE

# These give their operand's values as they are, and these give all of them along other axes.
IDENTICAL = frozenset("copy name pvary stop_gradient".split())
REARRANGING = frozenset("broadcast_in_dim reshape squeeze transpose".split())
# These change where elements are and compute nothing. XLA fuses them into their users.
VIEWS = (IDENTICAL | REARRANGING).union(
    """bitcast_convert_type concatenate dynamic_slice empty empty2 iota pad random_unwrap random_wrap rev slice split
    stack tile unstack""".split()
)
FUSIBLE = ELEMENTWISE | VIEWS

REDUCTIONS = frozenset(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor".split()
)
CUMULATIVE = frozenset("cumlogsumexp cummax cummin cumprod cumsum".split())
SCATTERS = frozenset("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub".split())
WRITES = SCATTERS | {"dynamic_update_slice"}
MOVING = VIEWS | WRITES | {"gather"}
# These draw until a draw is accepted.
SAMPLERS = frozenset({"random_gamma", "random_poisson"})
RANDOM = frozenset("random_bits random_fold_in random_seed random_split threefry2x32".split())
FACTORIZATIONS = frozenset(
    "cholesky eig eigh geqrf hessenberg householder_product lu ormqr qr schur svd triangular_solve tridiagonal".split()
)
WINDOWS = frozenset(
    """reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter_add""".split()
)
