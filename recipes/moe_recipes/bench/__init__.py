"""`moe bench`: the layer, timed beside its peers."""
