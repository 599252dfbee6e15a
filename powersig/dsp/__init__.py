"""From a trace to checked windows at one rate. Without SciPy, whose import costs more than a recording does."""

# glibc gives freed memory back to the system beyond twice the largest block that was ever freed. Every window would
# then fault its arrays' pages in again, which is a quarter of its time. So free one large block, without touching it.
# See M_MMAP_THRESHOLD in mallopt(3). Other allocators take no notice.
bytes(12 << 20)
