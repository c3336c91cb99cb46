"""What a crash or a bad disk leaves of the files that a save writes."""

import contextlib
import os
from pathlib import Path
from unittest import mock


def truncate(file):
    file.write_bytes(file.read_bytes()[:-20])


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@contextlib.contextmanager
def crashes(folder):
    """Yields a list, which gains the folder's files as a kill would leave them at each moment.

    A file of ours must be on the disk before it is renamed, or a power cut could empty it.
    """
    found, synced, rename = [], set(), os.replace

    def look():
        files = {}
        for file in folder.rglob("*"):
            with contextlib.suppress(OSError):  # it is a folder, or another rank has renamed it
                data = file.read_bytes()
                cut = len(data) // 2 if file.suffix == ".partial" else None
                files[file.relative_to(folder)] = data[:cut]
        found.extend([files] * (files not in found))

    def fsync(descriptor):
        look()
        synced.add(os.fstat(descriptor).st_ino)

    def replace(source, target):
        inode = Path(source).stat().st_ino
        assert inode in synced, f"{source} is renamed before it is synced"
        synced.remove(inode)
        rename(source, target)
        look()

    with mock.patch.multiple(os, fsync=fsync, replace=replace):
        yield found
    look()


def restored(files, folder):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
