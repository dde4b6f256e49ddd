"""What the language does not have is refused, with the line, the cause and a remedy."""

import dataclasses
import math

import numpy as np

import undertow as ut
from tests.frontend.cases import K, M, X, fails

TABLE, UP = np.ones(3), ut.vec(0.0, 1.0)


@ut.func
def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@ut.func
def clear(v):
    v[0] = 0.0


@ut.func
def only_if_positive(x):
    if x > 0:
        return x


@ut.func
def counts():
    yield 1


@ut.func
def sized(n: ut.Const[int]):
    pass


@ut.func
def of_vectors(a: ut.Array[ut.vec3]):
    pass


@ut.struct
class Point:
    x: float


@ut.struct
@dataclasses.dataclass(frozen=True)
class Fixed:
    x: float


# Syntax


@fails("not part of the kernel language.*Hint: use a tuple")
def test_dictionary():
    return {1: 2}  # here


@fails("made from one message alone")
def test_raise_with_two_arguments():
    raise ValueError("too large", 2)  # here


@fails("`try` is not part.*with `if`")
def test_try():
    try:  # here
        pass
    finally:
        pass


@fails("`global` is not part.*pass an array")
def test_global():
    global TABLE  # here


@fails("`del` in a kernel takes only variables", X)
def test_del(x):
    del x[0]  # here


@fails(r"`\*\*` takes a dict", X)
def test_double_star(x):
    return clear(**x)  # here


@fails("`:=` cannot be used inside", X)
def test_assignment_in_a_comprehension(x):
    return sum((t := a) * t for a in x)  # here


@fails("`if` of a comprehension must be constant", X)
def test_comprehension_with_a_run_time_filter(x):
    return [k for k in range(3) if x[k] > 0]  # here


@fails("`squares` would hold an iterator", X)
def test_named_generator(x):
    squares = (x[k] ** 2 for k in range(3))  # here
    return sum(squares), sum(squares)


@fails("`pairs` would hold an iterator", X)
def test_named_iterator(x):
    pairs = enumerate(x)  # here
    return pairs


@fails("list cannot be changed")
def test_list_cleared():
    items = []
    items.clear()  # here


@fails("takes no decorator")
def test_decorated_inner_function():
    @ut.func
    def inner():  # here
        pass


@fails(r"cannot take `\*\*k`")
def test_inner_function_with_keywords():
    return lambda **k: k  # here


# Names


@fails("`hieght` is not defined.*did you mean `height`", 1)
def test_misspelt_name(height):
    return hieght  # noqa: F821  # here


@fails("`y` is read before it is assigned")
def test_read_before_assignment():
    y += 1  # noqa: F821, F841  # here


@fails("`UP` in place: it is a captured constant")
def test_captured_vector_changed():
    UP[0] = 1.0  # here


@fails("`ut` is a module, which has no `.sine`")
def test_missing_attribute():
    return ut.sine(1.0)  # here


@fails("cannot assign to `math.pi`")
def test_assignment_to_a_module():
    math.pi = 3  # here


@fails("`y` is a vector of 2 on one path to here and a float on another", 1.0)
def test_two_shapes(x):
    y = x
    if x > 0:
        y = ut.vec(x, x)
    return y  # here


@fails("`work` is an array whose size is only known inside a branch", X)
def test_scratch_array_leaves_a_branch(x):
    if x[0] > 0:
        work = ut.zeros(int(x[2]))
    return work[0]  # here


@fails("`last` may be read before.*before the loop", X)
def test_carried_without_a_first_value(x):
    for i in range(len(x)):
        if i > 0:
            x[i] = last  # noqa: F821  # here
        last = x[i]  # noqa: F841


# Calls


@fails("`np.packbits` is not part", X)
def test_foreign_function(x):
    return np.packbits(x)  # here


@fails("`next` is not part of the kernel language", X)
def test_python_builtin(x):
    return next(x)  # here


@fails("a float cannot be called", 1.0)
def test_number_called(x):
    return x(2)  # here


@fails("`factorial` is recursive.*write a loop", 3)
def test_recursion(n):
    return factorial(n)  # here


@fails("wrong arguments to `clear`: missing")
def test_wrong_arguments():
    clear()  # here


@fails("`sin` takes 1 operand, not 2")
def test_wrong_operand_count():
    return ut.sin(1, 2)  # here


@fails("only `for`.* can run over a generator")
def test_generator_function():
    return tuple(counts())  # here


@fails("result of `only_if_positive` is a float on one path.*None", 1.0)
def test_result_on_one_path_only(x):
    return only_if_positive(x) + 1  # here


@fails("`n` of `sized` must be known when compiling", 3)
def test_const_from_a_run_time_value(n):
    sized(n)  # here


@fails("annotate the kernel's own parameter", np.ones((2, 30)))
def test_element_shape_unknown(m):
    of_vectors(m)  # here


@fails(r"index of `x` must be an integer, not a float.*int\(...\)", X)
def test_float_index(x):
    return x[len(x) / 2]  # here


@fails("too many indices for `x`: it has rank 1", X)
def test_too_many_indices(x):
    return x[0, 0]  # here


@fails("`x` is an array here.*index it", X)
def test_array_where_a_vector_is_needed(x):
    return ut.cross(x, x)  # here


@fails("`x` is a float here, which cannot be indexed", 1.0)
def test_number_indexed(x):
    return x[0]  # here


@fails("bound of a range must be an integer", 3.0)
def test_float_range(x):
    return len(range(x))  # here


@fails("cannot iterate over an int.*`range`", 3)
def test_iteration_over_a_number(n):
    for _ in n:  # here
        pass


@fails("a number has no length", 3)
def test_length_of_a_number(n):
    return len(n)  # here


@fails("bit operators cannot take a float", 1.0)
def test_bits_of_a_float(x):
    return x & 1  # here


@fails("`~` cannot take a float", 1.0)
def test_inverted_float(x):
    return ~x  # here


@fails("bools cannot be subtracted", K > 0)
def test_bools_subtracted(flags):
    return flags[0] - flags[1]  # here


@fails("a bool has no sign", K > 0)
def test_bool_negated(flags):
    return -flags[0]  # here


@fails("300 does not fit in u8", np.uint8(1))
def test_constant_too_wide(x):
    return x + 300  # here


@fails("tuples have no arithmetic.*ut.vec", 1.0)
def test_tuple_arithmetic(x):
    return (x, x) * 0.5  # here


@fails("cannot compare a tuple of 1 with a tuple of 1", 1.0)
def test_tuples_ordered(x):
    return (x,) < (2,)  # here


@fails("`is` cannot compare", 1.0)
def test_identity_of_numbers(x):
    return x is x  # here


@fails("cannot unpack a tuple of 2 into 3", 1.0)
def test_unpacking(x):
    _, _, _ = x, x  # here


@fails("truth of a vector of 2 is ambiguous.*any", 1.0)
def test_truth_of_a_vector(x):
    return 1 if UP == x else 0  # here


@fails("shapes do not match: a vector of 2 and a vector of 3")
def test_shapes_differ():
    return UP + ut.vec(1, 2, 3)  # here


@fails("product of a 3x3 matrix and a vector of 2")
def test_product_shapes():
    return ut.eye(3) @ UP  # here


@fails("`cross` takes two vectors of 2 or 3")
def test_cross_shapes():
    return ut.cross(UP, ut.vec(1, 2, 3))  # here


@fails("`trace` takes a matrix")
def test_trace_of_a_vector():
    return ut.trace(UP)  # here


@fails("rows differ in shape")
def test_ragged_matrix():
    return ut.mat([[1, 2], [3]])  # here


@fails("takes a list of rows")
def test_flat_matrix():
    return ut.mat([1, 2])  # here


@fails("unpack it")
def test_vector_of_a_tuple():
    return ut.vec((1, 2))  # here


@fails("a vector of 3 has 3 numbers, not 2")
def test_component_count():
    return ut.vec3(1, 2)  # here


@fails("cannot be empty")
def test_empty_vector():
    return ut.vec()  # here


@fails("slice needs constant integer bounds", 1.0)
def test_run_time_slice_of_a_tuple(x):
    return (1, 2, 3)[: int(x)]  # here


@fails("`axis` must be a constant axis")
def test_bad_axis():
    return UP.sum(axis=1)  # here


@fails("expected a dtype, not 'quad'")
def test_bad_dtype():
    ut.zeros(3, "quad")  # here


@fails(r"`v` holds i64.*v = v \+ w", K)
def test_float_into_an_integer_vector(k):
    v = ut.vec(k[0], k[1])
    v *= 0.5  # here


@fails("cannot be formatted with `d`", 1.0)
def test_bad_format(x):
    print(f"{x:d}")  # here


# Changes in place


@fails("`w` may share memory with `v`.*copy", 1.0)
def test_second_name(x):
    v = w = ut.vec(x, x)
    v[0] = 2.0
    return w  # here


@fails("`row` may share memory with `m`", 1.0)
def test_row_of_a_changed_matrix(x):
    m = ut.eye(2) * x
    row = m[0]
    m[0, 0] = 2.0
    return row  # here


@fails("passed as an inout argument.*copy", M)
def test_element_as_inout(a: ut.Array[ut.vec3]):
    clear(a[0])  # here


@fails("is a frozen dataclass")
def test_frozen_struct():
    p = Fixed(1.0)
    p.x = 2.0  # here


@fails("field `x` of `Point` must be float, not a vector")
def test_field_type():
    return Point(UP)  # here


@fails("right side of this update writes `x` too", K)
def test_update_whose_right_side_writes(x):
    x[0] += ut.atomic_add(x, 0, 1)  # here


# Parallel loops


@fails("`last` is carried from one iteration.*use `range`", X)
def test_carried(x):
    last = 0.0
    for i in ut.parallel(len(x)):
        x[i] += last  # here
        last = x[i]


@fails("`total` is carried", X)
def test_reduction_read(x):
    total = 0.0
    for i in ut.parallel(len(x)):
        total += x[i]
        x[i] = total  # here


@fails("`t` is private to each iteration", X)
def test_private_read_afterwards(x):
    t = 0.0
    for i in ut.parallel(len(x)):
        t = x[i]
    return t  # here


@fails("`total` is updated in two ways", X)
def test_two_kinds_of_update(x):
    total = 0.0
    for i in ut.parallel(len(x)):
        total += x[i]
        total *= 2  # here


@fails("`total` is both updated and assigned", X)
def test_updated_and_assigned(x):
    total = 0.0
    for i in ut.parallel(len(x)):  # here
        total += x[i]
        total = 0.0


@fails("`break` cannot leave a parallel loop.*`continue`", X)
def test_break(x):
    for _ in ut.parallel(len(x)):
        break  # here


@fails("`return` cannot leave a parallel loop", X)
def test_return(x):
    for _ in ut.parallel(len(x)):
        return  # here


@fails("cannot have an `else`")
def test_parallel_else():
    for _ in ut.parallel(3):  # here
        pass
    else:
        pass


@fails(r"ut.parallel\(\*a.shape\)", M)
def test_parallel_over_a_shape(m):
    for _ in ut.parallel(m.shape):  # here
        pass


@fails("can only be what a `for` statement runs over")
def test_parallel_inside_enumerate():
    for _ in enumerate(ut.parallel(3)):  # here
        pass


@fails("`k` holds i64, and cannot be updated by a f64", K)
def test_integers_updated_by_a_float(k):
    for _ in ut.parallel(3):
        k[0] += 0.5  # here


@fails(r"write `ut.atomic_add\(a, i, v\)`", X)
def test_atomic_on_an_element(x):
    ut.atomic_add(x[0], 0, 1.0)  # here


@fails(r"`m` in place: it may be a view(?!.*copy).*index the array itself", X, 1)
def test_changing_one_of_two_slices_is_not_cured_by_a_copy(x, k):
    m = x[1:3] if k else ut.vec(0.0, 0.0)
    m *= 2  # here


@fails(r"`m` may share memory with `x`(?!.*copy).*index the array again", X, 1)
def test_reading_one_of_two_slices_after_its_array_changed(x, k):
    m = x[1:3] if k else ut.vec(0.0, 0.0)
    x[1] = 0
    return m[0]  # here


@fails("too many indices for a temporary array", X)
def test_an_array_without_a_name(x):
    return (2 * x)[0, 0]  # here


@fails("cannot read the annotation.*`vector` is not defined", X)
def test_a_local_annotation_with_an_unknown_name(x):
    s: ut.Array[vector] = ut.zeros((2, 3))  # here  # noqa: F821
    return s[0]


@fails(r"`s` must be .*Array", X)
def test_a_local_annotation_that_does_not_match(x):
    s: ut.Array[ut.vec3] = ut.zeros((2, 4))  # here
    return s[0]
