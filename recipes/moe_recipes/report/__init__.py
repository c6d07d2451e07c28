"""`moe report`: the record of a run, and the page that draws it."""
