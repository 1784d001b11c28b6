"""Decoding only the part of a JPEG that a crop needs.

`header` reads the tables, `scan` walks the Huffman codes, `index` remembers where the walk passed,
`cut` copies a window into a smaller JPEG, and `decode` hands that to libjpeg-turbo.
"""
