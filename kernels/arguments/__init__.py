"""The arguments of the CPU kernels, declared once for the caller and the kernel. Nothing here needs LLVM.

A kernel gets a block of 64-bit words. A subclass of `Arguments`, in a module of this package, names them:

    class Term(Arguments):  # a group of fields, for use in other declarations
        address: Address
        strides: Items[int]

    class Sum(Arguments, kernels=["module.factory"]):
        y: Address
        scale: float
        terms: Items[Term]

The caller gives every field by name, and hands the result to `Lowering.step`:

    Sum(y=result, scale=0.5, terms=[Term(address=x, strides=x.strides) for x in views])

The kernel annotates its first parameter with the declaration:

    def kernel(args: Sum, tile: int, scratch: int) -> int:
        for i in range(len(args.terms)):
            stride = args.terms[i].strides[0]

    field                 the caller gives                  the kernel reads
    int, float            a number                          int64, float64
    Address               a view                            its address
    OptionalAddress       a view or None                    its address or 0
    KernelOf[D]           a Kernel whose declaration is D   its address, for `invoke`
    OptionalKernelOf[D]   the same or None                  its address or 0
    a declaration         an instance of it                 its fields
    Items[X]              any number of X                   `items[i]` and `len(items)`
    Rest[X]               any number of X                   `items[i]`; the last field, with no stored length
    Opaque                an instance of any declaration    its address, to pass on to another kernel

X is int, float or a declaration. A declaration may extend another by inheriting from it.

Inside a kernel, where addresses and kernels are integers:

- The fields are loaded once, on entry, so reading them in a loop is free. Items are read from memory each
  time, unless `dsl.record.private_copy(item)` has loaded them.
- Calling a declaration by keywords builds a block on the stack: `invoke(args.loop, Rows(...), 0, 0)`. Each
  place in the source has one block, which the next pass of a loop overwrites. `Rest` takes a tuple there;
  `Items` and `Opaque` cannot be built.
- With `rows_at = pointer_to(Rows)`, `rows_at(address)` is a block in scratch memory, which needs
  `Rows.nbytes(count)` bytes. Its fields can be assigned: `rows.operands[i].address += step`.
  `items_setter` points an `Items` field at items that lie elsewhere.
- Blocks can be passed to `helper` and `traced` functions. Traced code sees a `dsl.record.Record`.
"""

from .declaration import Arguments

__all__ = ["Arguments"]
