"""The reader of text, in all its dialects. It is one for all vendors, and infers each file's layout.

A recording passes through `source` (lines), `exports` (a table), `structure` (header and rows), `layout` (each column's
part), `rows` (numbers) and `log` (a trace for each device). `table` reads manifests and settings.
"""
