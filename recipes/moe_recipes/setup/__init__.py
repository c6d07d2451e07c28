"""`moe setup fairseq`: installs fairseq, and the hook that makes it run."""
