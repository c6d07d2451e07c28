"""`moe report`: a callback keeps a record of a run, and the command draws it on one page."""
