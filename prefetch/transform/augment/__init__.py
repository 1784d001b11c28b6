"""The augmentations beyond crop and flip.

`settings` are their fields. `steps` draws what happens to each sample's bytes, `pixels` and `warp`
do it, and `stage` fits that between the crop and normalisation. `finish` plans erasing and mixing.
"""
