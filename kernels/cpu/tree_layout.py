"""The sizes that multinomial's lowering and its kernels agree on."""

FAN = 16  # weights in a leaf, and children of a node
TABLE_HEAD, TABLE_TAIL = 3, 8  # words before and after the running sums of a table
LOOK_UP_BATCH = 64  # draws whose leaves are fetched together
