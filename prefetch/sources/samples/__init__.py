"""Records as plain Python values: decoding, reshaping and streaming them."""
