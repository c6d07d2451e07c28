"""File systems that fail or differ as real ones do."""

import contextlib
import os
import resource
import sys
from pathlib import Path
from unittest import mock

import fsspec
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem


@contextlib.contextmanager
def full_disk(room):
    """In this process and its children, a write fails once its file has `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        # An import in the block would leave a cut-off .pyc, which breaks every later import.
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def serve_bucket(root):
    """`bucket://` becomes an object store that ranks share. It has no mkdir and no rename."""

    class Bucket(DirFileSystem):
        protocol = "bucket"

        def __init__(self):
            super().__init__(str(root), LocalFileSystem(auto_mkdir=True))

        def makedirs(self, path, exist_ok=False):
            pass

        def mv(self, source, target):
            draft = Path(self._join(f"upload-{os.getpid()}"))
            draft.write_bytes(self.cat_file(source))
            draft.replace(self._join(target))
            self.rm(source)

    fsspec.register_implementation("bucket", Bucket, clobber=True)
