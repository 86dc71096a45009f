"""Damaging a checkpoint as storage does: in place, so that every name of the file is hit."""

import zipfile


def damage(path, how="zero"):
    """Hits the bytes of the largest tensor, of a file or of a folder's first shard."""
    if path.is_dir():
        path = min(path.glob("*.distcp"))
        content = bytearray(path.read_bytes())
        start = max(range(0, len(content) - 64, 64), key=lambda at: len(set(content[at : at + 64])))  # random bytes
    else:
        content = bytearray(path.read_bytes())
        with zipfile.ZipFile(path) as archive:
            tensors = [entry for entry in archive.infolist() if "/data/" in entry.filename]
            start = content.index(archive.read(max(tensors, key=lambda entry: entry.file_size))) + 99
    if how == "zero":
        content[start : start + 64] = bytes(64)
    elif how == "flip":
        content[start] ^= 1
    else:
        del content[start:]
    path.write_bytes(content)
